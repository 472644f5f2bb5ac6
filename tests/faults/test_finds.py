"""What the long soak has found."""

import sqlite3

import pytest

import rollstore
from rollstore._engine.compaction import Compaction
from rollstore_backends.jsonl import _objects
from tests.faults.proxy import Proxy


@pytest.mark.timeout(60)
def test_a_waiting_write_ends_if_room_comes_while_its_handle_compacts(open_sqlite, monkeypatch):
    writer, reader = open_sqlite(capacity=1), open_sqlite()
    writer.write({"serial": 0})

    def make_room_and_compact(*_):
        monkeypatch.undo()
        reader.take(1)
        return True

    monkeypatch.setattr(Compaction, "is_due", make_room_and_compact)
    assert writer.write({"serial": 1}, timeout=0.1).tolist() == [1]
    assert reader.take(1)["serial"].tolist() == [1]


def test_a_kept_error_does_not_keep_a_sqlite_file_locked(open_sqlite):
    backend = open_sqlite()._handle.engine.replica.backend
    with pytest.raises(sqlite3.IntegrityError) as kept, backend._writing() as cursor:
        cursor.execute("INSERT INTO rollstore_log SELECT * FROM rollstore_log")
    assert open_sqlite(options={"lock_timeout": 0.1}).write({"n": 0}).tolist() == [0], kept


@pytest.mark.timeout(60)
@pytest.mark.parametrize("spared", [0, 2])
def test_an_upload_ends_if_the_go_ahead_for_its_body_never_comes(s3, new_storage, monkeypatch, spared):
    monkeypatch.setattr(_objects, "_UPLOAD_SECONDS", 2)
    with Proxy(s3.port) as proxy:
        client = s3.storage_options | {"endpoint_url": s3.url.replace(f":{s3.port}", f":{proxy.port}")}
        with rollstore.open(new_storage("jsonl-s3"), options={"storage_options": client}) as buffer:
            proxy.plan("swallow reply", spared)
            buffer.write({"n": 0})
            assert proxy.is_done and buffer.take(9, partial=True, timeout=0).records() == [{"n": 0}]
