"""JSONL on S3, and on fsspec's file system in memory."""

import gc
import json
import multiprocessing
import pickle
import uuid

import fsspec
import pytest

import rollstore
from rollstore import BackendError, Chunk, ConfigError, CorruptionError
from rollstore_backends.jsonl import JsonlBackend
from tests.support import manual, servers


class Place:
    def __init__(self, root, storage_options):
        self.url, self.storage_options = f"{root}/{uuid.uuid4().hex}/data.jsonl", storage_options
        self.settings = {"path": self.url, "options": {"storage_options": storage_options}}
        self.fs, self.file = fsspec.url_to_fs(self.url, **storage_options, use_listings_cache=False)

    def backend(self, name="default"):
        return JsonlBackend(self.url, name, storage_options=self.storage_options)

    def objects(self, folder=""):
        return sorted(self.fs.find(f"{self.file}.rollstore/{folder}"))

    def numbers(self):
        parts = map(self.fs.cat_file, self.objects("first/lines"))
        return [json.loads(line)["n"] for part in parts for line in part.splitlines()]


@pytest.fixture
def on_s3(s3):
    return Place(f"s3://{s3.bucket}", s3.storage_options)


@pytest.fixture(params=["s3", "memory"])
def place(request):
    return request.getfixturevalue("on_s3") if request.param == "s3" else Place("memory://runs[1]", {})


def chunk(number):
    return Chunk.from_records([{"n": number}])


def test_handles_share_a_users_object_and_leave_it_as_it_is(place):
    content = b'{"n": 1}\r\n{"n": 2}'
    place.fs.pipe_file(place.file, content)
    with rollstore.open(place.settings, create=False) as first:
        assert next(iter(first.scan(9)))["n"].tolist() == [1, 2]
        assert place.objects() == []
        first.write({"n": 3})
        with pickle.loads(pickle.dumps(first)) as second:
            assert second.take(1)["n"].tolist() == [1]
    with rollstore.open(place.settings) as buffer:
        assert buffer.take(len(buffer))["n"].tolist() == [2, 3]
    assert place.numbers() == [3]
    place.backend().destroy()
    assert place.objects() == []
    assert place.fs.cat_file(place.file) == content


def test_the_journal_is_rewritten_and_read_again(place):
    backend = place.backend()
    for number in range(12):
        backend.trim(backend.append(b"%d" % number, {str(number): chunk(number)}))
    del backend
    gc.collect()  # while one is left, the next backend would share its journal
    assert len(place.objects("first/journal")) < 12
    assert place.backend().headers(0, 99) == [(12, b"11")]
    assert place.backend().load(["0"])[0].records() == [{"n": 0}]
    assert place.numbers() == list(range(12))


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("rewrites", [False, True])
def test_a_second_process_gives_an_error_and_loses_nothing(on_s3, rewrites):
    def write_too():
        other = on_s3.backend()
        other.append(bytes(100_000), {})
        other.append(b"three", {"c": chunk(3)})
        other.trim(3 if rewrites else 0)

    backend = on_s3.backend()
    backend.append(b"one", {"a": chunk(1)})
    process = multiprocessing.get_context("fork").Process(target=write_too, daemon=True)
    process.start()
    process.join(120)
    assert process.exitcode == 0
    assert len(on_s3.objects("first/journal")) == (1 if rewrites else 4)
    with pytest.raises(ConfigError, match="one process at a time"):
        backend.append(b"refused", {"b": chunk(2)})
    again = on_s3.backend()
    assert again.append(b"four", {}) == 4
    assert again.headers(3, 9) == [(3, b"three"), (4, b"four")]
    assert [each and each.records() for each in again.load("abc")] == [[{"n": 1}], None, [{"n": 3}]]


@pytest.mark.parametrize("failing", ["/lines/", "/journal/"])
@pytest.mark.parametrize("landed", [False, True])
def test_a_failed_request_repeats_no_line(failing, landed, monkeypatch):
    place = Place("memory://runs", {})
    real = type(place.fs).pipe_file

    def fail_once(fs, path, *arguments, **keywords):
        if landed or failing not in path:
            real(fs, path, *arguments, **keywords)
        if failing in path:
            monkeypatch.undo()
            raise ConnectionResetError

    with rollstore.open(place.settings) as buffer:
        monkeypatch.setattr(type(place.fs), "pipe_file", fail_once)
        buffer.write({"n": 1})
        assert type(place.fs).pipe_file is real
        buffer.write({"n": 2})
        assert buffer.take(len(buffer))["n"].tolist() == place.numbers() == [1, 2]


@pytest.mark.parametrize("folder", ["first/lines", "first/journal"])
def test_a_damaged_or_missing_object_is_named(place, folder):
    for number in range(2):
        place.backend().append(b"header", {str(number): chunk(number)})
    file = place.objects(folder)[-2]
    good = place.fs.cat_file(file)
    gc.collect()
    for bad in (good[:-2] + bytes([good[-2] ^ 1]) + good[-1:], good[:-1], b"", None):
        place.fs.rm_file(file) if bad is None else place.fs.pipe_file(file, bad)
        with pytest.raises(CorruptionError, match=file.rpartition("/")[2]):
            place.backend().headers(1, 9), place.backend().load(["0", "1"])


def test_a_missing_bucket_is_an_error_and_is_not_made(on_s3, s3):
    with pytest.raises(BackendError, match="bucket"):
        rollstore.open(on_s3.settings, path="s3://misspelt/data.jsonl")
    assert not on_s3.fs.exists("misspelt")


def test_a_server_that_is_down_is_a_backend_error(on_s3, s3):
    options = json.loads(
        json.dumps(s3.storage_options).replace(s3.url, f"http://127.0.0.1:{servers.free_port()}")
    )
    with pytest.raises(BackendError, match="connect"):
        rollstore.open(on_s3.url, options={"storage_options": options})


def test_the_manuals_example_takes_its_keys_from_a_profile(s3, tmp_path, monkeypatch):
    keys = "[profile lab]\naws_access_key_id = {key}\naws_secret_access_key = {secret}\n"
    (tmp_path / "aws").write_text(keys.format(**s3.storage_options))
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "aws"))
    monkeypatch.setenv("AWS_ENDPOINT_URL", s3.url)
    with manual.run("jsonl.md", "py", folder=tmp_path, names={"rollstore": rollstore})["buffer"] as buffer:
        buffer.write({"n": 1})
    files = fsspec.filesystem("s3", **s3.storage_options, use_listings_cache=False)
    lines = files.cat("bucket/run-7/rollouts.jsonl.rollstore/first/lines/*.jsonl")
    assert list(lines.values()) == [b'{"n":1}\n']
