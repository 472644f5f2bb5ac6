"""The settings of a handle, from keywords, mappings and files."""

from rollstore._config.config import StorageConfig

__all__ = ["StorageConfig"]  # pickles of release 0.1.0 look for it here
