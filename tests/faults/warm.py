"""Imported once by the process from which workers are forked, so that each starts in milliseconds."""

import gc
import importlib
import tempfile

import rollstore

for _name in ("duckdb", "postgresql", "mysql", "redis", "jsonl"):
    importlib.import_module(f"rollstore_backends.{_name}")
with tempfile.TemporaryDirectory() as _folder, rollstore.open(f"{_folder}/warm.db") as _buffer:
    _buffer.write({"reward": 0.0})
    _buffer.take(1, strategy="prioritized")
gc.freeze()
