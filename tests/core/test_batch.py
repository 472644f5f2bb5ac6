import numpy as np
import pytest

import rollstore
from rollstore import Batch, RecordError
from rollstore.units import Groups
from tests.support.helpers import assert_same, numbered


def test_columns_and_records_are_two_views_of_the_same_data():
    batch = Batch({"obs": {"image": np.ones((2, 3), np.uint8)}, "reward": [0, 0.5], "text": ["a", "b"]})
    assert (len(batch), batch.keys(), "obs.image" in batch, "image" in batch) == (
        2,
        ["obs", "reward", "text"],
        True,
        False,
    )
    assert_same(batch["obs"], {"image": np.ones((2, 3), np.uint8)})
    assert_same(batch["reward"], np.array([0, 0.5]))
    assert_same(batch.records()[0], {"obs": {"image": np.ones(3, np.uint8)}, "reward": 0, "text": "a"})


@pytest.mark.parametrize("columns", [{"a": [1], "b": [1, 2]}, {"a": 1}, {"a": "text"}, [{"a": 1}]])
def test_columns_need_one_value_for_each_record(columns):
    with pytest.raises(RecordError):
        Batch(columns)


def test_field_that_some_records_lack_must_be_asked_for_with_a_fill():
    batch = Batch.from_records([{"x": np.int8([1, 2])}, {"y": 1}])
    with pytest.raises(KeyError, match="1 of 2 records lack the field 'x'"):
        batch["x"]
    with pytest.raises(RecordError, match="unknown field 'xx'"):
        batch["xx"]
    assert_same(batch.get("x", 0), np.int8([[1, 2], [0, 0]]))
    assert_same(batch.get("y", np.nan), np.array([np.nan, 1]))
    assert (batch.get("y"), batch.get("z", 2).tolist()) == ([None, 1], [2, 2])
    assert batch.present("x").tolist() == [True, False]
    assert_same(batch.select([0])["x"], np.int8([[1, 2]]))


def test_field_may_be_a_mapping_in_only_some_records():
    assert Batch.from_records([{"info": None}, {"info": {"a": 1}}])["info"] == [None, {"a": 1}]


def test_padding_keeps_the_dtype_unless_the_fill_needs_more():
    batch = Batch.from_records([{"t": np.int32([1, 2])}, {"t": np.int32([3])}, {"t": []}])
    assert_same(batch.padded("t"), np.int32([[1, 2], [3, 0], [0, 0]]))
    assert_same(batch.padded("t", fill=-100, side="left"), np.int32([[1, 2], [-100, 3], [-100, -100]]))
    assert batch.padded("t", fill=0.5)[1].tolist() == [3, 0.5]
    assert batch.lengths("t").tolist() == [2, 1, 0]
    with pytest.raises(RecordError, match="not a numeric array"):
        Batch({"t": ["text"]}).padded("t")


def test_select_and_with_columns_keep_metadata_and_leave_the_original():
    buffer = rollstore.open()
    buffer.write(numbered(0, 1, 2, 3), group=["a", "a", "b", "b"], version=[1, 2, 3, None])
    batch = buffer.take(2, unit=Groups())
    part = batch.select(np.array([False, True, True, True])).with_columns(n=[7, 8, 9], m=np.ones(3))
    assert (part.ids.tolist(), part.versions.tolist(), part.offsets.tolist()) == (
        [1, 2, 3],
        [2, 3, -1],
        [0, 1, 3],
    )
    assert (part["n"].tolist(), batch["n"].tolist(), len(batch.select([]))) == ([7, 8, 9], [0, 1, 2, 3], 0)
    with pytest.raises(RecordError, match="another length"):
        batch.with_columns(m=[1])


def test_arrow_table_has_the_same_values_for_strided_nested_and_missing_fields():
    images = np.arange(12).reshape(2, 2, 3)[:, :, ::-1]
    batch = Batch(
        {"obs": {"image": images, "on": images > 3}, "t": [np.arange(1), np.arange(2)], "s": ["a", None]}
    )
    assert batch.to_arrow().to_pydict() == {
        "obs": [{"image": image.tolist(), "on": (image > 3).tolist()} for image in images],
        "t": [[0], [0, 1]],
        "s": ["a", None],
    }
