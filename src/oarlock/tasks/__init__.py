"""The built-in tasks. They use only the public API, so each is also an example of a `Task`."""
