"""Hooks, and the finding of backends, strategies and formats by name."""
