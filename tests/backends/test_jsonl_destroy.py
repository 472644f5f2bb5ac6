"""A handle that outlives its buffer, which this process or another has destroyed and made again."""

import contextlib
import subprocess
import sys
import time

import fsspec
import pytest

import rollstore
from rollstore import Chunk, CorruptionError
from rollstore_backends.jsonl import JsonlBackend

REPLACE = """
import rollstore
from rollstore_backends.jsonl import JsonlBackend
JsonlBackend(settings["path"], "default", **settings.get("options", {})).destroy()
with rollstore.open(settings) as new:
    new.write([{"n": 0}, {"n": 1}])
"""


@pytest.fixture(params=["jsonl", "jsonl-s3"])
def settings(request, new_storage):
    return new_storage(request.param)


def replace(settings, elsewhere=False):
    if elsewhere:
        subprocess.run([sys.executable, "-c", f"settings = {settings!r}\n{REPLACE}"], check=True)
    else:
        exec(REPLACE, {"settings": settings})


def backend(settings):
    return JsonlBackend(settings["path"], "default", **settings.get("options", {}))


def file_system(settings):
    options = settings.get("options", {}).get("storage_options", {})
    return fsspec.url_to_fs(settings["path"], **options, use_listings_cache=False)


def stored(settings):
    system, file = file_system(settings)
    return {each: system.cat_file(each) for each in system.find(file.rpartition("/")[0])}


def chunks(key):
    return {key: Chunk.from_records([{"n": -9}])}


@pytest.mark.parametrize("elsewhere", [False, True])
def test_every_call_raises_and_changes_no_byte(settings, elsewhere):
    old = rollstore.open(settings, lease_seconds=3600)  # a heartbeat would be a second writer on S3
    for number in range(5):  # more entries than the new buffer has
        old.write({"n": -1 - number})
    old.sample(50)
    lease = old.lease(1)
    replace(settings, elsewhere)
    before = stored(settings)
    for call in (
        lambda: old.write({"n": -9}),
        lambda: old.delete([1, 2]),
        lambda: old.take(2, timeout=0),
        lambda: old.sample(2),
        lease.ack,
        old.compact,
        old.destroy,
    ):
        with pytest.raises(CorruptionError):
            call()
    with contextlib.suppress(CorruptionError):
        old.close()
    assert stored(settings) == before
    with rollstore.open(settings) as new:
        assert new.take(len(new))["n"].tolist() == [0, 1]


def test_a_handle_that_only_reads_finds_out_too(settings):
    old = rollstore.open(settings)
    old.write({"n": -1})
    old.sample(1)
    replace(settings, elsewhere=True)
    time.sleep(1)  # on an object store, reads look once a second
    with pytest.raises(CorruptionError):
        old.sample(1)
    with contextlib.suppress(CorruptionError):
        old.close()


@pytest.mark.parametrize("elsewhere", [False, True])
def test_an_old_backend_frees_nothing_of_the_new_buffer(settings, elsewhere):
    old = backend(settings)
    old.append(b"one", {})
    replace(settings, elsewhere)
    before, new = stored(settings), backend(settings)
    assert new.chunk_keys()
    old.drop(new.chunk_keys())
    old.trim(99)
    assert old.append_after(new.headers(1, 1)[0], b"two", chunks("a"), 9) is None
    assert stored(settings) == before


def test_append_after_stores_nothing_unless_the_log_holds_that_header(settings):
    log = backend(settings)
    log.append(b"one", {})
    assert log.append_after((1, b"one"), b"two", chunks("a"), 9) == [(1, b"one"), (2, b"two")]
    log.trim(2)
    before = stored(settings)
    for known in [(1, b"one"), (2, b"other"), (3, b"two")]:
        assert log.append_after(known, b"three", chunks("b"), 9) is None
    assert stored(settings) == before


@pytest.mark.parametrize("entries", [1, 8], ids=["number taken", "number free"])
def test_a_buffer_replaced_in_the_middle_of_an_upload_is_left_as_it_was(new_storage, monkeypatch, entries):
    settings, after = new_storage("jsonl-s3"), []
    old = backend(settings)
    for _ in range(entries):
        old.append(b"old", {})

    def replace_first(path, *arguments, **keywords):
        monkeypatch.undo()
        replace(settings, elsewhere=True)
        after.append(stored(settings))
        return system.pipe_file(path, *arguments, **keywords)

    system = old._files.fs
    monkeypatch.setattr(system, "pipe_file", replace_first)
    assert old.append_after((entries, b"old"), b"late", chunks("a"), 9) is None
    assert [stored(settings)] == after
