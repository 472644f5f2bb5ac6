"""Data that earlier releases stored must open whole. Never change these files to make a test pass."""

import gzip
import struct
import zlib
from pathlib import Path

import pytest

import rollstore
from rollstore._format import envelope, headers
from rollstore._format.headers import decode_header
from rollstore_backends.queue import QueueBackend
from tests.compatibility import history, history_2, stores
from tests.compatibility.stores import read_log

CHECKS = {"format-1": history.check, "format-2": history_2.check}
FORMATS = [Path(__file__).parent / name for name in CHECKS]
each_format = pytest.mark.parametrize("folder", FORMATS, ids=lambda folder: folder.name)


class GivenLog(QueueBackend):
    sharing = "process"

    def __init__(self, path, name, *, create, stored):
        self.path, self.name = path, name
        self._log, self._chunks = stored()


def open_log(log, chunks):
    return rollstore.open(storage_type=f"{__name__}:GivenLog", options={"stored": lambda: (log, chunks)})


@each_format
@pytest.mark.parametrize("kind", ["sqlite", "duckdb", "jsonl", "jsonl-s3", "postgresql", "mysql", "redis"])
def test_stored_buffer_opens_whole(folder, kind, new_storage, tmp_path):
    settings = stores.empty_place(kind, new_storage(kind))
    stores.load(kind, settings, tmp_path, folder / kind)
    for packed in tmp_path.glob("*.gz"):
        packed.with_suffix("").write_bytes(gzip.decompress(packed.read_bytes()))
    with rollstore.open(settings, create=False) as buffer:
        CHECKS[folder.name](buffer)


@each_format
def test_snapshot_opens_whole(folder, storage):
    with rollstore.restore(folder / "snapshot", storage) as buffer:
        CHECKS[folder.name](buffer)


@each_format
def test_log_replays_to_the_same_state(folder):
    CHECKS[folder.name](open_log(*read_log(folder)))


def test_log_of_format_1_has_every_kind_of_its_entries():
    log, _ = read_log(FORMATS[0])
    kinds = {type(decode_header(data, position).entry) for position, data in log.items()}
    assert kinds == {kind for kind in headers.KINDS if kind.__struct_config__.tag < 18}


def test_log_of_format_2_has_every_kind_of_its_entries_and_chunks():
    log, chunks = read_log(FORMATS[1])
    kinds = {type(decode_header(data, position).entry) for position, data in log.items()}
    assert kinds >= {kind for kind in headers.KINDS if kind.__struct_config__.tag >= 18}
    assert {data[5:6] for data in chunks.values()} == {b"R", b"F", b"P"}


def test_log_of_format_2_opens_whole_from_its_checkpoint():
    log, chunks = read_log(FORMATS[1], "compacted-log.txt")
    assert min(log) > 1
    history_2.check(open_log(log, chunks))


def test_every_format_has_its_files():
    assert len(FORMATS) == envelope.NEWEST_FORMAT


def of_version_99(frame):
    body = bytes([99]) + frame[5:]
    return struct.pack("<I", zlib.crc32(body)) + body


def test_log_of_a_newer_format_is_refused_untouched():
    log, chunks = read_log(FORMATS[-1])
    log[len(log) + 1] = of_version_99(log[len(log)])
    before = dict(log), dict(chunks)
    with pytest.raises(rollstore.ConfigError, match="format version 99"):
        open_log(log, chunks)
    assert (log, chunks) == before


def test_snapshot_of_a_newer_format_is_refused(tmp_path):
    data = (FORMATS[-1] / "snapshot").read_bytes()
    start = struct.unpack("<Q", data[-8:])[0] + 8
    (tmp_path / "newer").write_bytes(data[:start] + of_version_99(data[start:-8]) + data[-8:])
    with pytest.raises(rollstore.ConfigError, match="format version 99"):
        rollstore.restore(tmp_path / "newer")
