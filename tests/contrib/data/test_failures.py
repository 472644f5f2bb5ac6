"""A failed import leaves the buffer as it was, and no file can run code or exhaust memory."""

import base64
import gzip
import io
import json
import os
import pickle
import signal
import subprocess
import sys
import zipfile

import h5py
import lz4.frame
import numpy as np
import pyarrow as pa
import pytest

import rollstore
from rollstore_contrib.data import DataError, import_data
from tests.contrib.data import samples
from tests.contrib.data.samples import ROWS, episode_lengths, jsonl, records
from tests.support.helpers import in_thread

NUMBERED = [{"n": n} for n in range(100)]


def test_a_bad_last_line_leaves_even_an_evicting_buffer_as_it_was(open_buffer, saved):
    buffer = open_buffer(capacity=10, on_full="evict")
    buffer.write({"mine": 1})
    with pytest.raises(DataError, match="line 10001"):
        import_data(saved("t.jsonl", jsonl(NUMBERED * 100) + "{"), buffer)
    assert records(buffer) == [{"mine": 1}]


@pytest.mark.parametrize("name", ["missing.jsonl", "bad.jsonl"])
def test_a_bad_source_creates_no_buffer(saved, tmp_path, name):
    saved("bad.jsonl", jsonl(ROWS) + "{")
    with pytest.raises(DataError, match=name):
        import_data(tmp_path / name, tmp_path / "new.db")
    assert not (tmp_path / "new.db").exists()


def test_a_record_that_the_buffer_refuses_undoes_the_import(open_buffer, saved):
    buffer = open_buffer(fields={"n": "int64"})
    with pytest.raises(DataError, match=r"t\.jsonl, line 5001: field 'n'"):
        import_data(saved("t.jsonl", jsonl([*NUMBERED * 50, {"n": "x"}])), buffer)
    assert len(buffer) == 0


@pytest.mark.parametrize(
    ("on_full", "error"), [("block", rollstore.WaitTimeoutError), ("error", rollstore.FullError)]
)
def test_a_full_buffer_says_so_and_the_import_can_be_run_again(open_buffer, caplog, on_full, error):
    buffer = open_buffer(capacity=50, on_full=on_full)
    buffer.write({"mine": 1})
    with pytest.raises(error, match="The import was undone"):
        import_data(NUMBERED, buffer, timeout=0.05)
    assert records(buffer) == [{"mine": 1}]
    assert ("room for 49 of 100 records" in caplog.text) == (on_full == "block")
    buffer.reconfigure(capacity=200)
    import_data(NUMBERED, buffer)
    assert records(buffer) == [{"mine": 1}, *NUMBERED]


def test_an_import_flows_through_a_small_queue(open_buffer):
    buffer = open_buffer(capacity=8)
    importing = in_thread(import_data, NUMBERED, buffer, timeout=60)
    assert [record for _ in range(20) for record in buffer.take(5, timeout=60).records()] == NUMBERED
    assert importing.result(60).records == 100


def test_an_interrupt_undoes_the_import_and_a_finished_one_may_be_repeated(open_buffer):
    def interrupt(read, written):
        if written > 4096:
            raise KeyboardInterrupt

    buffer = open_buffer()
    with pytest.raises(KeyboardInterrupt):
        import_data(NUMBERED * 100, buffer, progress=interrupt)
    assert len(buffer) == 0
    for times in (1, 2):
        import_data(NUMBERED * 100, buffer)
        assert len(buffer) == 10_000 * times


def test_a_killed_import_is_run_again_without_duplicates(saved, tmp_path, opened):
    steps = np.arange(10_000)
    path = saved("steps.npz", samples.npz(obs=steps, actions=steps, terminals=steps % 2500 == 2499))
    script = (
        "import os, sys; from rollstore_contrib.data import import_data;"
        "import_data(*sys.argv[1:], progress=lambda _, written: written > 5000 and os.kill(os.getpid(), 9))"
    )
    killed = subprocess.run([sys.executable, "-c", script, path, tmp_path / "b.db"], capture_output=True)
    buffer = opened(rollstore.open(tmp_path / "b.db"))
    assert (killed.returncode, len(buffer)) == (-signal.SIGKILL, 8192)
    buffer.write({"obs": -1})
    import_data(path, tmp_path / "b.db")
    assert [record["obs"] for record in records(buffer)] == [-1, *steps]
    assert episode_lengths(buffer) == [1, *[2500] * 4]


class MakesFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def in_episode(trap):
    data = [{b"nd": True, b"type": [["", "|O"]], b"kind": b"O", b"shape": [1], b"data": pickle.dumps(trap)}]
    episode = samples.rllib_episode(slice(0, 1), actions={"data": data, "lookback": 0})
    return samples.parquet({"item": [episode]})


def in_field_metadata(trap):
    marks = {b"ARROW:extension:name": b"some.tensor", b"ARROW:extension:metadata": pickle.dumps(trap)}
    schema = pa.schema([pa.field("x", pa.list_(pa.int8()), metadata=marks)])
    return samples.parquet(pa.table([[[1]]], schema=schema))


def in_trinity_blob(trap):
    plain = pickle.dumps(trap)
    blob = b"TRXP\x01" + len(plain).to_bytes(8, "little") + bytes(8) + plain
    return samples.sqlite(t=[{"experience_bytes": blob}])


def in_storage(trap):
    tokens = samples.call("torch.storage", "_load_from_bytes", samples.opcodes(pickle.dumps(trap)))
    return samples.sqlite(t=[{"serialized_exp": samples.trinity_pickle(tokens)}])


TRAPS = {
    "packed.json": lambda trap: jsonl([samples.rllib_batch(pack=lambda _: samples.packed(trap))]),
    "objects.json": lambda trap: jsonl(
        [samples.rllib_batch(pack=lambda _: samples.packed(np.array([trap])))]
    ),
    "cell.parquet": lambda trap: samples.parquet({"obs": [samples.packed(trap)], "action": [0]}),
    "episode.parquet": in_episode,
    "metadata.parquet": in_field_metadata,
    "objects.npz": lambda trap: samples.npz(obs=np.array([trap]), action=[0]),
    "blob.db": lambda trap: samples.sqlite(t=[{"obs": pickle.dumps(trap), "action": 0}]),
    "trinity.db": lambda trap: samples.sqlite(t=[{"serialized_exp": pickle.dumps(trap)}]),
    "trinity-blob.db": in_trinity_blob,
    "trinity-storage.db": in_storage,
    "plain.pkl": pickle.dumps,
}


@pytest.mark.parametrize("name", TRAPS)
def test_a_function_that_a_file_names_is_refused_and_never_called(imported, saved, tmp_path, name):
    with pytest.raises(DataError, match=r"names 'posix\.mkdir'|only code could|could run code"):
        imported(saved(name, TRAPS[name](MakesFolder(tmp_path / "called"))))
    assert not (tmp_path / "called").exists()


@pytest.mark.parametrize("kind", ["link", "storage"])
def test_hdf5_cannot_reach_into_other_files(imported, saved, tmp_path, kind):
    other = str(saved("other", b"private!"))
    with h5py.File(tmp_path / "t.h5", "w") as file:
        if kind == "link":
            file["x"] = h5py.ExternalLink(other, "/x")
        else:
            file.create_dataset("x", (8,), "u1", external=[(other, 0, 8)])
    with pytest.raises(DataError, match=r"another file|other files"):
        imported(tmp_path / "t.h5")


def zip_of(content):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("t.jsonl", content)
    return file.getvalue()


LONG = {"text": "x" * 200_000}
WIDE = np.zeros((1, 50_000))
DEEP = '{"a": ' + "[" * 30 + "]" * 30 + "}"  # never ends if the work doubles with each level
LARGE = [
    ("line_bytes", "t.jsonl", jsonl([LONG])),
    ("line_bytes", "t.json", json.dumps([LONG])),
    ("line_bytes", "t.csv", "a,b\n1," + LONG["text"]),
    ("archive_bytes", "t.jsonl.gz", gzip.compress(jsonl([LONG]).encode())),
    ("archive_bytes", "t.zip", zip_of(jsonl([LONG]))),
    ("decompressed_bytes", "t.jsonl", jsonl([{"obs": samples.packed(WIDE), "action": 0}])),
    ("decompressed_bytes", "t.npz", samples.npz(np.savez_compressed, x=WIDE)),
    ("decompressed_bytes", "t.parquet", samples.parquet({"x": list(WIDE)})),
    ("depth", "t.jsonl", DEEP),
    ("depth", "t.json", f"[{DEEP}]"),
]


@pytest.mark.parametrize(("limit", "name", "content"), LARGE, ids=[f"{a}-{b}" for a, b, _ in LARGE])
def test_a_limit_refuses_by_name_and_can_be_changed(imported, saved, limit, name, content):
    path = saved(name, content)
    with pytest.raises(DataError, match=f"exceeds the limit {limit}"):
        imported(path, limits={limit: 20 if limit == "depth" else 100_000})
    assert imported(path)[1].records == 1


def packed_bytes(data):
    return jsonl([{"obs": base64.b64encode(lz4.frame.compress(data)).decode(), "action": 0}])


def with_tokens(*tensor):
    return samples.sqlite(t=[{"serialized_exp": samples.trinity_pickle(samples.torch_tensor(*tensor))}])


def doubled(times):
    value = [0]
    for _ in range(times):
        value = [value, value]
    return value


BOMBS = {
    "deep.jsonl": ('{"a": ' + "[" * 100_000 + "]" * 100_000 + "}", "limit depth"),
    "deep.json": ("[" * 100_000, "limit depth"),
    "deep.csv": ("obs,action\n" + "(" * 100_000 + "1,0\n", "limit depth"),
    "deep-pickle.jsonl": (packed_bytes(b"\x80\x04)" + b"\x85" * 100_000 + b"."), "limit depth"),
    "doubling-pickle.jsonl": (packed_bytes(pickle.dumps(doubled(30))), "repeats its parts"),
    "stretched-tensor.db": (with_tokens([1], 0, (2**40,), (0,)), "limit decompressed_bytes"),
    "overreaching-tensor.db": (with_tokens([1], 0, (9,), (1,)), "outside its storage"),
}


@pytest.mark.parametrize("name", BOMBS)
def test_a_small_file_that_stands_for_a_huge_value_is_refused(imported, saved, name):
    with pytest.raises(DataError, match=BOMBS[name][1]):
        imported(saved(name, BOMBS[name][0]))


def test_an_unknown_limit_is_refused(imported):
    with pytest.raises(rollstore.ConfigError, match="line_bytes"):
        imported(ROWS, limits={"lines": 1})


def test_an_error_hides_the_password(imported):
    with pytest.raises(DataError) as caught:
        imported("postgresql+nodriver://me:hunter2@127.0.0.1/db", table="t")
    assert "hunter2" not in str(caught.value)
