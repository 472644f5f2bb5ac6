import dataclasses
import enum
import pickle
import struct

import ml_dtypes
import numpy as np
import pytest

import rollstore
from rollstore import Batch, RecordError
from tests.support.helpers import assert_same

ODD_NAN = struct.unpack("<d", struct.pack("<Q", 0x7FF8_0000_0000_0123))[0]
VALUES = [
    *(None, True, -0.0, ODD_NAN, float("-inf"), -(2**63), 2**64, -(10**30), 1 - 2j, "", "é\0🙂", b"\0\xff"),
    *([], {}, [1, [2.5, None], {"a": np.int8(3)}], {1: "int key", "b": np.arange(2)}, {"a": {"b.c": 1}}),
    *(np.float16(0.1), np.uint64(2**64 - 1), np.bool_(True), np.complex64(1j), ml_dtypes.bfloat16(1.5)),
    *(np.array(3.0), np.zeros((0, 3)), np.arange(6, dtype=">i2"), np.arange(6.0).reshape(2, 3).T[::-1]),
    *(np.array([np.nan, 1], ml_dtypes.bfloat16), np.array(["a", "bc"]), np.array(["2020-01-01"], "M8[D]")),
]


@pytest.mark.parametrize("together", [False, True])
def test_every_kind_of_value_comes_back_exactly(every_storage, opened, together):
    buffer = opened(rollstore.open(every_storage))
    records = [{"value": value, f"only {place % 20}": place} for place, value in enumerate(VALUES)] + [{}]
    for data in [records] if together else records:
        buffer.write(data)
    for read in (buffer.sample, buffer.sample, buffer.take):
        batch = read(len(records), strategy="fifo")
        assert_same(batch.records(), records)
    assert_same(pickle.loads(pickle.dumps(batch)).records(), records)


@pytest.mark.parametrize("value", VALUES, ids=str)
def test_run_of_like_records_comes_back_exactly(open_buffer, value):
    buffer = open_buffer()
    for data in ({"value": value}, {"value": value}, [{"value": value}] * 2, [{"value": value}] * 8):
        buffer.write(data)
    assert_same(buffer.take(12).records(), [{"value": value}] * 12)


@pytest.mark.parametrize(
    "odd", [{"a": 1, "c": {"d": 2}}, {"b": {"d": 2}, "a": 1.5}, {"a": 1, "b": 2}, {"a": 1}]
)
def test_one_odd_record_among_like_ones_comes_back_exactly(odd):
    records = [{"a": 1, "b": {"c": "text"}}] * 7 + [odd]
    assert Batch.from_records(records).records() == records


def test_small_writes_that_change_layout_keep_their_order_and_metadata():
    buffer, rng, expected = rollstore.open(capacity=900, on_full="evict"), np.random.default_rng(0), []
    makers = [
        lambda n: n,
        float,
        np.float32,
        lambda n: n + 2**63,
        lambda n: np.full(2, n),
        lambda n: np.full(3, n),
    ]
    for _ in range(40):
        make, version = makers[rng.integers(6)], [None, 5][rng.integers(2)]
        for _ in range(rng.choice([1, 3, 300])):
            count = rng.choice([1, 1, 1, 4])
            records = [{"x": make(len(expected) + n)} for n in range(count)]
            ids = buffer.write(records[0] if count == 1 else Batch.from_records(records), version=version)
            assert ids.tolist() == list(range(len(expected), len(expected) + count))
            expected += [(record, version or -1) for record in records]
    batch = next(buffer.scan(900))
    assert_same(batch.records(), [record for record, _ in expected[-900:]])
    assert batch.versions.tolist() == [version for _, version in expected[-900:]]


def test_dataclasses_tuples_and_enums_are_stored_as_plain_values(open_buffer):
    @dataclasses.dataclass
    class Record:
        pair: tuple
        colour: int

    buffer = open_buffer()
    buffer.write(Record((1, 2), enum.IntEnum("Colour", "RED").RED))
    assert_same(buffer.take(1).records(), [{"pair": [1, 2], "colour": 1}])


@pytest.mark.torch
def test_tensors_come_back_as_arrays_and_convert_back(open_buffer):
    import torch

    buffer = open_buffer()
    tensors = {
        "half": torch.tensor([1.5, 2], dtype=torch.bfloat16),
        "grad": torch.ones(2, requires_grad=True),
    }
    buffer.write([tensors | {"text": "a", "deep": {"n": torch.tensor(3)}}] * 2, priority=torch.tensor([1, 2]))
    batch = buffer.take(2)
    assert (batch["half"].dtype, batch.priorities.tolist()) == (ml_dtypes.bfloat16, [1, 2])
    assert torch.equal(batch.to_torch()["half"][0], tensors["half"])
    cast = batch.to_torch(float_dtype=torch.float64)
    assert (cast["grad"].dtype, cast["deep"]["n"].dtype, cast["text"]) == (
        torch.float64,
        torch.int64,
        ["a", "a"],
    )


def looped():
    value = {}
    value["again"] = value
    return value


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"x": {1, 2}}, "record 1, field 'x': values of type set"),
        ({"x": {"y": np.array([None])}}, "record 1, field 'x.y': arrays of dtype object"),
        ({"x": np.ma.array([1], mask=[True])}, "field 'x': a masked array"),
        ({"x": "\ud800"}, "field 'x': the text has a lone surrogate"),
        ({"x": {(1, 2): 3}}, "field 'x': keys of nested mappings"),
        ({3: 1}, "record 1: field names must be str"),
        (7, "record 1: expected a mapping"),
        ({"x": looped()}, "limits.depth"),
        ({"x": bytes(2001)}, "record 1: 2,001 bytes is more than limits.record_bytes"),
        (dict.fromkeys(map(str, range(51))), "record 1: more than limits.fields"),
        ({"obs": np.zeros(16)}, r"record 1, field 'obs': expected float32\[17\], got shape \(16,\)"),
        ({"obs": {"a": 1}}, "field 'obs': expected float32.17., got a mapping"),
        ({"obs": np.full(17, 1e300)}, "cannot hold 1e.300"),
        ({"tokens": [1.5]}, r"record 1, field 'tokens': expected uint8\[\*\], which cannot hold 1.5"),
        ({"tokens": [256]}, "cannot hold 256"),
        ({"tokens": np.int8([-1])}, "cannot hold -1"),
        ({"tokens": [np.nan]}, "cannot hold nan"),
        ({"tokens": [[1], [1, 2]]}, "uneven"),
        ({"text": 3}, "expected str, got int"),
    ],
)
def test_bad_record_is_named_and_nothing_is_written(open_buffer, record, message):
    fields = {"obs": "float32[17]", "tokens": "uint8[*]", "text": "str"}
    buffer = open_buffer(fields=fields, limits={"record_bytes": 2000, "fields": 50})
    with pytest.raises(RecordError, match=message):
        buffer.write([{"fine": 1}, record])
    for data in (record, [record] * 8):
        with pytest.raises(RecordError):
            buffer.write(data)
    assert len(buffer) == 0


@pytest.mark.parametrize(
    "metadata",
    [
        *({"priority": [1, 2, 3]}, {"priority": "high"}, {"version": 1.5}, {"version": -2}, {"group": 1.5}),
        *({"group_size": 2}, {"group": "a", "group_size": 0}, {"episode": [0]}, {"key": 1.5}),
    ],
)
def test_bad_metadata_is_named_and_nothing_is_written(metadata):
    buffer = rollstore.open()
    with pytest.raises(RecordError, match=list(metadata)[-1]):
        buffer.write([{"n": 0}, {"n": 1}], **metadata)
    assert len(buffer) == 0


def test_declared_fields_are_cast_and_ragged_ones_never_stack(open_buffer):
    buffer = open_buffer(fields={"obs.x": "float32[2]", "tokens": "int32[*]", "action": "int8"})
    buffer.write([{"obs": {"x": [1, 2]}, "tokens": [4.0, 5.0], "action": 3}] * 2)
    batch = buffer.take(2)
    assert_same(batch["obs.x"], np.float32([[1, 2]] * 2))
    assert_same(batch.select([1])["tokens"], [np.int32([4, 5])])
    assert_same(batch["action"], np.int8([3, 3]))
