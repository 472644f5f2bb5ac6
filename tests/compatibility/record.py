"""Stores the files of a new format version: `python -m tests.compatibility.record`.

The files of a released version are never rewritten, so it skips what is there.
"""

import contextlib
import gzip
import sqlite3
import tempfile
from pathlib import Path

from rollstore._format.envelope import NEWEST_FORMAT
from tests.compatibility import history, stores
from tests.support import servers

FOLDER = Path(__file__).parent / f"format-{NEWEST_FORMAT}"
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
        history.play(settings, scratch / "snapshot", compact=True)
        stores.save(kind, settings, files, FOLDER / kind)
    for file in (FOLDER / kind).glob("*.*db"):  # mostly empty pages
        file.with_name(f"{file.name}.gz").write_bytes(gzip.compress(file.read_bytes(), mtime=0))
        file.unlink()


def record_log(scratch):
    history.play({"path": str(scratch / "log.db")}, FOLDER / "snapshot", compact=False)
    with contextlib.closing(sqlite3.connect(scratch / "log.db")) as database:
        rows = database.execute("SELECT position, header FROM rollstore_log ORDER BY position").fetchall()
        rows += database.execute("SELECT chunk, data FROM rollstore_chunks").fetchall()
    (FOLDER / "log.txt").write_text("".join(f"{key} {data.hex()}\n" for key, data in rows))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        for kind in [*stores.FILES, *SERVERS]:
            if not (FOLDER / kind).exists():
                record_backend(kind, Path(scratch))
        if not (FOLDER / "log.txt").exists():
            record_log(Path(scratch))
