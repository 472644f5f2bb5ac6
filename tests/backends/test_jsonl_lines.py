"""What the lines look like to other programs, and that values still come back exactly."""

import json
import shutil
import struct
import subprocess

import ml_dtypes
import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import rollstore
from rollstore_backends.jsonl import JsonlBackend

ODD_NAN = struct.unpack("<d", bytes.fromhex("efbeadde0000f8ff"))[0]
ML_DTYPES = [ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2]
VALUES = {
    "floats": [0.1, -0.0, 5e-324, 1.0, float("inf"), float("-inf"), ODD_NAN],
    "ints": [2**53 + 1, 2**64 - 1, 2**64, -(2**63) - 1, 10**5000],
    "text": 'a "line"\nwith\r\u2028 every\0thing ✓',
    "bytes": [b"", b"\xff\n"],
    "complex": complex(ODD_NAN, -0.0),
    "keys": [{1: "int", "1": "str", "1_": None, -5: np.float16(2)}, {True: 0}, {1: 0}],
    "nested": {"empty": {}, "none": None, "list": [[], [np.arange(2)], {"a": b"b"}]},
    "zero_d": np.array(np.nan, np.float32),
    "scalar": np.uint8(7),
    "empty": np.zeros((2, 0, 3), np.int16),
    "uint64": np.array([2**64 - 1, 1], np.uint64),
    "big_endian": np.array([1.5, np.inf], ">f4"),
    "strided": np.arange(6, dtype=np.complex64).reshape(2, 3).T,
    "long": np.ones(2, np.longdouble) / 3,
    "dates": np.array(["2020-02-29", "NaT"], "datetime64[D]"),
    "words": np.array([["a", "bc"]]),
    "int4": np.array([-8, 7], ml_dtypes.int4),
}


def exactly(value):
    """A form in which equal means the same types, shapes and bits."""
    if isinstance(value, np.ndarray | np.generic):
        return type(value), value.dtype, value.shape, value.tobytes()
    if isinstance(value, float | complex):
        return type(value), np.array(value).tobytes()
    if isinstance(value, list):
        return [exactly(item) for item in value]
    if isinstance(value, dict):
        return {(type(key), key): exactly(item) for key, item in value.items()}
    return type(value), value


def strict_lines(file):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    return [json.loads(line, parse_constant=refuse) for line in file.read_bytes().splitlines()]


def stored_and_loaded(file, records):
    with rollstore.open(file) as buffer:
        buffer.write(records)
    with rollstore.open(file) as buffer:
        return buffer.take(len(records), timeout=0).records()


@pytest.mark.parametrize("name", VALUES)
def test_a_value_comes_back_exactly_from_a_line_of_strict_json(tmp_path, name):
    file, records = tmp_path / "data.jsonl", [{name: VALUES[name]}, {}, {name: VALUES[name]}]
    assert exactly(stored_and_loaded(file, records)) == exactly(records)
    assert [list(line) for line in strict_lines(file)] == [[name], [], [name]]


@pytest.mark.parametrize("dtype", [np.float16, *ML_DTYPES])
def test_every_bit_pattern_of_a_small_float_comes_back(tmp_path, dtype):
    size = np.dtype(dtype).itemsize
    records = [{"x": np.arange(256**size, dtype=f"u{size}").view(dtype)}]
    assert exactly(stored_and_loaded(tmp_path / "data.jsonl", records)) == exactly(records)


@st.composite
def random_bits(draw):
    dtype = np.dtype(draw(st.sampled_from(["<f4", ">f8", "<c8", ">c16", "<i8", ">u2", "<m8[s]", "S2"])))
    shape = draw(arrays.array_shapes(min_dims=0, min_side=0, max_side=2))
    count = int(np.prod(shape)) * dtype.itemsize
    data = draw(st.lists(st.sampled_from([0, 1, 0x7F, 0x80, 0xF0, 0xFF]), min_size=count, max_size=count))
    return np.frombuffer(bytes(data), dtype).reshape(shape)


LEAVES = st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.binary() | random_bits()
KEYS = st.sampled_from([0, 1, "0", "0_", "a"])
TREES = st.recursive(LEAVES, lambda tree: st.lists(tree) | st.dictionaries(KEYS, tree), max_leaves=6)


@settings(
    max_examples=40, deadline=None, derandomize=True, database=None, suppress_health_check=list(HealthCheck)
)
@given(st.lists(TREES, min_size=1, max_size=3))
def test_any_values_come_back_exactly(tmp_path, values):
    records = [{"x": [value]} for value in values]
    backend = JsonlBackend(str(tmp_path / "data.jsonl"), "default")
    backend.append(b"header", {"key": rollstore.Chunk.from_records(records)})
    (chunk,) = backend.load(["key"])
    backend.destroy()
    assert exactly(chunk.records()) == exactly(records)


def test_lines_hold_the_fields_and_nothing_else(tmp_path):
    file = tmp_path / "data.jsonl"
    with rollstore.open(file) as buffer:
        record = {"obs": np.array([0.5, np.nan], np.float32), "info": {"ok": np.True_}, "raw": b"hi", "é": 1}
        buffer.write(record, priority=2, version=3, group="g")
    assert file.read_text("utf-8") == '{"obs":[0.5,null],"info":{"ok":true},"raw":"aGk=","é":1}\n'


@pytest.fixture
def mixed_file(tmp_path):
    file = tmp_path / "data.jsonl"
    values = VALUES | {"floats": [0.1, ODD_NAN]}
    stored_and_loaded(file, [values | {"step": np.int32(step)} for step in range(3)])
    return file


def test_pandas_reads_the_file(mixed_file):
    frame = pytest.importorskip("pandas").read_json(mixed_file, lines=True)
    assert list(frame.columns) == [*VALUES, "step"]
    assert frame["step"].tolist() == [0, 1, 2]


@pytest.mark.skipif(not shutil.which("jq"), reason="jq is not installed")
def test_jq_reads_the_file(mixed_file):
    assert subprocess.check_output(["jq", ".step", mixed_file], text=True).split() == ["0", "1", "2"]
