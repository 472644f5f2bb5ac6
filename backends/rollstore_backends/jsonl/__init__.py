"""Buffers as JSON Lines, on any fsspec file system. docs/jsonl.md has the stored layout."""

from rollstore_backends.jsonl._backend import JsonlBackend

__all__ = ["JsonlBackend"]
