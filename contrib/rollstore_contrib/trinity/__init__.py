"""Trinity-RFT's buffer wrappers on Rollstore. docs/trinity.md lists the differences."""

from rollstore_contrib.trinity._config import (
    BufferConfig,
    ReadStrategy,
    StorageConfig,
    StorageType,
    is_database_url,
    is_json_file,
)
from rollstore_contrib.trinity._experience import EID, Experience
from rollstore_contrib.trinity._install import install
from rollstore_contrib.trinity._queue import QueueWrapper
from rollstore_contrib.trinity._stored import DBWrapper, FileWrapper

__all__ = [
    "EID",
    "BufferConfig",
    "DBWrapper",
    "Experience",
    "FileWrapper",
    "QueueWrapper",
    "ReadStrategy",
    "StorageConfig",
    "StorageType",
    "install",
    "is_database_url",
    "is_json_file",
]
