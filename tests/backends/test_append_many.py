"""What a server's group commit asks of a backend."""

import contextlib

from rollstore import Chunk
from rollstore._config.config import make_config
from rollstore.testing._scratch import open_backend
from rollstore_backends.sqlite import SQLiteBackend


def test_entries_land_in_order_after_those_of_others_or_not_at_all(every_storage):
    with contextlib.closing(open_backend(make_config(every_storage, {}))) as backend:
        backend.append(b"first", {})
        chunks = [{f"key-{n}": Chunk.from_records([{"n": n}])} for n in range(3)]
        assert backend.append_many((1, b"other"), [(b"x", chunks[0]), (b"y", {})], 10) is None
        page = backend.append_many((1, b"first"), [(b"a", chunks[1]), (b"b", {})], 10)
        assert list(page) == [(1, b"first"), (2, b"a"), (3, b"b")]
        page = backend.append_many((2, b"a"), [(b"c", {}), (b"d", chunks[2])], 10)
        assert list(page) == [(2, b"a"), (3, b"b"), (4, b"c"), (5, b"d")]
        assert backend.append(b"last", {}) == 6
        loaded = backend.load(["key-0", "key-1", "key-2"])
        assert [chunk and chunk.records() for chunk in loaded] == [None, [{"n": 1}], [{"n": 2}]]


def test_a_subclass_that_changes_appends_still_sees_each(tmp_path):
    class Noting(SQLiteBackend):
        def append(self, header, chunks):
            seen.append(header)
            return super().append(header, chunks)

    seen, chunks = [], {"key": Chunk.from_records([{"n": 0}])}
    with contextlib.closing(Noting(str(tmp_path / "buffer.db"), "default")) as backend:
        backend.append(b"first", {})
        backend.append_many((1, b"first"), [(b"a", chunks), (b"b", {})], 10)
    assert seen == [b"first", b"a", b"b"]
