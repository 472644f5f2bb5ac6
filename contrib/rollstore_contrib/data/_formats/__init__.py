"""The built-in formats. Each is imported only when a file needs it."""
