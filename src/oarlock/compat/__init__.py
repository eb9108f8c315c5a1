"""Other tools' files and classes."""
