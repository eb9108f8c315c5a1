"""The built-in tasks. Each is an ordinary `Task`, and imports nothing from the training or parallel packages."""
