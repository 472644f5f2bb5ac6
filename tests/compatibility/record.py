"""Stores the files of a new format version: `python -m tests.compatibility.record`.

The files of a released version are never rewritten, so it skips what is there.
"""

import contextlib
import gzip
import sqlite3
import tempfile
from pathlib import Path

from rollstore._format.envelope import NEWEST_FORMAT
from tests.compatibility import history_2, stores
from tests.support import servers

FOLDER = Path(__file__).parent / f"format-{NEWEST_FORMAT}"
HISTORY = {2: history_2}[NEWEST_FORMAT]  # a new format needs a history with what it adds
LOGS = {"log.txt": False, "compacted-log.txt": True}
SERVERS = {
    "postgresql": servers.PostgreSQLServer,
    "mysql": servers.MariaDBServer,
    "redis": servers.RedisServer,
    "jsonl-s3": servers.S3Server,
}


def record_backend(kind, scratch):
    (files := scratch / kind).mkdir()
    with SERVERS.get(kind, contextlib.nullcontext)() as server:
        if kind == "jsonl-s3":
            options = {"storage_options": server.storage_options}
            settings = {"path": f"s3://{server.bucket}/golden/buffer.jsonl", "options": options}
        else:
            settings = {"path": server.url if server else str(files / stores.FILES[kind])}
        settings = stores.empty_place(kind, settings)
        HISTORY.play(settings, scratch / "snapshot", compact=True)
        stores.save(kind, settings, files, FOLDER / kind)
    for file in (FOLDER / kind).glob("*.*db"):  # mostly empty pages
        file.with_name(f"{file.name}.gz").write_bytes(gzip.compress(file.read_bytes(), mtime=0))
        file.unlink()


def record_log(name, scratch):
    """The whole log comes with the snapshot."""
    path, compact = scratch / f"{name}.db", LOGS[name]
    HISTORY.play({"path": str(path)}, (scratch if compact else FOLDER) / "snapshot", compact)
    with contextlib.closing(sqlite3.connect(path)) as database:
        rows = database.execute("SELECT position, header FROM rollstore_log ORDER BY position").fetchall()
        rows += database.execute("SELECT chunk, data FROM rollstore_chunks").fetchall()
    (FOLDER / name).write_text("".join(f"{key} {data.hex()}\n" for key, data in rows))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        FOLDER.mkdir(exist_ok=True)
        for name in LOGS:
            if not (FOLDER / name).exists():
                record_log(name, Path(scratch))
        for kind in [*stores.FILES, *SERVERS]:
            if not (FOLDER / kind).exists():
                record_backend(kind, Path(scratch))
