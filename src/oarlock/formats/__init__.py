"""Other tools' settings files, read as Oarlock's settings."""
