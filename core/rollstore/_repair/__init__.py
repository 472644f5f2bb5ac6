"""Finds damage in a stored buffer, and saves what is intact."""
