"""Other libraries' types go in as they are: as values, as columns and as metadata."""

import dataclasses
import enum
import io
import uuid

import ml_dtypes
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from PIL import Image

import rollstore
from rollstore import Batch, RecordError

needs_torch = pytest.mark.torch
RUN = uuid.UUID(int=255)
RUN_TEXT = "00000000-0000-0000-0000-0000000000ff"


class WithArray:
    def __init__(self, array):
        self._array = array

    def __array__(self, dtype=None, copy=None):
        return self._array


class WithDLPack:
    def __init__(self, array):
        self._array = array

    def __dlpack__(self, **options):
        return self._array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self._array.__dlpack_device__()


class Failing:
    def __array__(self, dtype=None, copy=None):
        raise KeyError("the device is gone")


class Move(enum.Enum):
    LEFT, RIGHT, WAIT, BOTH = 0, 1, "wait", (0, 1)


def jax_array(array):
    return pytest.importorskip("jax.numpy").asarray(array)


def tensor(array):
    pytest.importorskip("torch")
    return Batch({"x": array[None]}).to_torch()["x"][0]


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def tensordict():
    return pytest.importorskip("tensordict")


@pytest.fixture(
    params=[
        WithArray,
        WithDLPack,
        pytest.param(jax_array, marks=needs_torch),
        pytest.param(tensor, marks=needs_torch),
    ]
)
def foreign(request):
    return lambda values, dtype: request.param(np.array(values, dtype))


def stored(buffer):
    (batch,) = buffer.scan(1000)
    return batch


def same(actual, expected, dtype):
    np.testing.assert_array_equal(actual, np.array(expected, dtype), strict=True)


def test_arrays_are_values_and_columns(open_buffer, foreign):
    buffer, rows = open_buffer(), [[1, 2], [3, 4]]
    buffer.write({"x": foreign([0, 9], "f2"), "deep": {"y": foreign(5, "i4")}})
    buffer.write(Batch({"x": foreign(rows, "f2")}).with_columns(deep={"y": foreign([6, 7], "i4")}))
    buffer.write(Batch({"x": [foreign(row, "f2") for row in rows], "deep": {"y": foreign([8, 9], "i4")}}))
    same(stored(buffer)["x"], [[0, 9], *rows, *rows], "f2")
    same(stored(buffer)["deep.y"], [5, 6, 7, 8, 9], "i4")


def test_arrays_are_ids_and_metadata(open_buffer, foreign):
    buffer = open_buffer()
    whole = foreign([4, 5, 6], "i4")
    buffer.write([{"x": 0}] * 3, priority=foreign(2, "f4"), version=whole, group=whole, group_size=1)
    buffer.update_priorities(foreign([1], "i4"), foreign([7], "f4"))
    buffer.update_priorities([foreign(2, "i4")], [foreign(9, "f4")])
    batch = stored(buffer)
    assert batch.priorities.tolist() == [2, 7, 9]
    assert batch.versions.tolist() == batch.groups.tolist() == [4, 5, 6]
    assert buffer.delete(foreign([0, 2], "i4")) == 2


@needs_torch
@pytest.mark.parametrize("wrap", [jax_array, lambda array: WithDLPack(jax_array(array))])
def test_bfloat16_keeps_its_bits(open_buffer, wrap):
    buffer, values = open_buffer(), np.array([[0.1, 3e38], [-0.0, 1]], ml_dtypes.bfloat16)
    buffer.write({"x": wrap(values[0])})
    buffer.write(Batch({"x": wrap(values[1:])}), priority=wrap(values[1, 1:]))
    batch = stored(buffer)
    assert (batch["x"].dtype, batch["x"].tobytes(), batch.priorities[1]) == (
        values.dtype,
        values.tobytes(),
        1,
    )


@needs_torch
def test_jax_values_without_numbers_are_refused():
    jax, buffer = pytest.importorskip("jax"), rollstore.open()
    deleted = jax.numpy.ones(2)
    deleted.delete()
    for value in (jax.random.key(0), deleted):
        with pytest.raises(RecordError, match="record 0, field 'x'"):
            buffer.write({"x": value})
    with pytest.raises(RecordError, match="Tracer"):
        jax.jit(lambda x: buffer.write({"x": x}))(1.0)
    with pytest.raises(RecordError, match="write takes a record"):
        buffer.write(jax.numpy.float32(1))


@pytest.mark.parametrize(
    ("mode", "colour", "dtype"),
    [("RGB", (1, 2, 3), "u1"), ("L", 7, "u1"), ("I;16", 700, "<u2"), ("F", 0.5, "f4"), ("1", 1, "?")],
)
def test_images_are_their_pixels(open_buffer, mode, colour, dtype):
    buffer, image = open_buffer(), Image.new(mode, (3, 2), colour)
    buffer.write({"x": image})
    buffer.write(Batch({"x": [image, image]}))
    expected = np.array([[[colour] * 3] * 2] * 3, dtype)
    same(stored(buffer)["x"], expected, dtype)
    assert stored(buffer)["x"].tobytes() == expected.tobytes()


def truncated_image():
    Image.effect_noise((64, 64), 50).save(file := io.BytesIO(), "PNG")
    return Image.open(io.BytesIO(file.getvalue()[:200]))


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (Failing, "the device is gone"),
        (lambda: WithArray("no array"), "cannot be stored"),
        (lambda: WithArray(np.ma.array([1], mask=[True])), "mask"),
        (lambda: np.ma.array([1], mask=[True]), "mask"),
        (lambda: Image.new("P", (1, 1)), "palette"),
        (truncated_image, "truncated"),
        (lambda: pa.array([2**60 + 1, None]), "gaps"),
        (lambda: pd.Series([2**60 + 1, None], dtype="Int64"), "gaps"),
    ],
)
def test_what_cannot_be_read_whole_is_a_record_error_everywhere(make, reason):
    buffer = rollstore.open()
    for use in (
        lambda value: buffer.write([{"x": 1}, {"x": [value]}]),
        lambda value: Batch({"x": value}),
        lambda value: Batch({"x": [1]}).with_columns(y={"z": value}),
        lambda value: buffer.write({"x": 1}, priority=value),
        lambda value: buffer.write({"x": 1}, episode=[value]),
        lambda value: buffer.update_priorities(value, 1),
    ):
        with pytest.raises(RecordError, match=reason):
            use(make())
    assert len(buffer) == 0


@pytest.mark.parametrize("ids", [[[1], [2, 3]], "12", RUN])
def test_what_is_no_array_of_ids_is_refused(ids):
    with pytest.raises(RecordError, match="ids"):
        rollstore.open().delete(ids)


def test_enums_and_uuids_are_their_values(open_buffer):
    buffer = open_buffer()
    record = {"moves": list(Move), "run": RUN, "by": {Move.LEFT: 1, RUN: 2}}
    assert buffer.write(record, key=RUN).tolist() == buffer.write(record, key=RUN_TEXT).tolist()
    assert buffer.take(1).records() == [
        {"moves": [0, 1, "wait", [0, 1]], "run": RUN_TEXT, "by": {0: 1, RUN_TEXT: 2}}
    ]
    moves = [Move.RIGHT, Move.LEFT]
    buffer.write(Batch({"move": moves}), group=[RUN, Move.WAIT], group_size=1, version=moves)
    batch = stored(buffer)
    same(batch["move"], [1, 0], "i8")
    assert (batch.groups.tolist(), batch.versions.tolist()) == ([RUN_TEXT, "wait"], [1, 0])


def test_a_uuid_links_an_episode(open_buffer):
    buffer = open_buffer()
    buffer.write({"t": 0}, episode=RUN)
    buffer.write({"t": 1, "terminated": True}, episode=RUN)
    assert buffer.sample(1, unit="episodes", timeout=0)["t"].tolist() == [0, 1]


def test_keys_that_would_merge_are_refused():
    with pytest.raises(RecordError, match="two keys"):
        Batch.from_records([{"by": {Move.LEFT: 1, 0: 2}}])


def test_plain_values_that_offer_an_array_too_keep_their_form():
    def offering(base):
        return type("Offering", (base,), {"__array__": lambda *_, **__: np.zeros(9)})

    point = dataclasses.make_dataclass("Point", ["x"], bases=(offering(object),))(1)
    values = [offering(kind)(value) for kind, value in [(int, 3), (str, "a"), (list, [1]), (dict, {"k": 1})]]
    values += [point, enum.IntEnum("Level", "LOW").LOW, enum.StrEnum("Side", "TOP").TOP, np.str_("b")]
    (record,) = Batch.from_records([{"x": values}]).records()
    assert repr(record["x"]) == repr([3, "a", [1], {"k": 1}, {"x": 1}, 1, "top", "b"])


def test_pandas_and_arrow_columns_go_by_position(open_buffer):
    buffer, frame = open_buffer(), pd.DataFrame({"n": [1, 2], "text": ["a", "b"]}, index=[1, 0])
    batch = Batch(dict(frame.items())).with_columns(tokens=pa.array([[1], [2, 3]]))
    buffer.write(batch, priority=frame["n"], group=frame["text"], group_size=1)
    buffer.update_priorities(pd.Series([0], dtype=object), pd.Series([5]))
    batch = stored(buffer)
    assert (batch["n"].tolist(), batch["text"], batch.groups.tolist()) == ([1, 2], ["a", "b"], ["a", "b"])
    assert (batch.padded("tokens").tolist(), batch.priorities.tolist()) == ([[1, 0], [2, 3]], [5, 2])
    assert len(buffer.write(pd.Series([{"n": 3}, {"n": 4}]))) == 2


@needs_torch
@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
@pytest.mark.parametrize("layout", ["jagged", "strided"])
def test_a_nested_tensor_is_a_ragged_column_or_a_list(open_buffer, torch, layout):
    buffer, rows = open_buffer(), [torch.full((n, 2), n, dtype=torch.bfloat16) for n in (1, 0, 2)]
    nested = torch.nested.nested_tensor(rows, layout=getattr(torch, layout), requires_grad=True)
    buffer.write(Batch({"x": nested}))
    buffer.write({"x": nested})
    *columns, whole = stored(buffer)["x"]
    for arrays in (columns, whole):
        assert [array.tolist() for array in arrays] == [[[1, 1]], [], [[2, 2], [2, 2]]]
        assert {array.dtype.name for array in arrays} == {"bfloat16"}
    with pytest.raises(RecordError, match="priority"):
        buffer.write([{"x": 1}] * 3, priority=nested)


@needs_torch
def test_losses_that_need_gradients_are_priorities(torch):
    buffer, losses = rollstore.open(), torch.tensor([2.0, 3.0], requires_grad=True)
    buffer.write([{"x": 1}] * 2, priority=list(losses))
    assert stored(buffer).priorities.tolist() == [2, 3]


ROWS = [
    {"obs": [0, 1], "next": {"reward": 0.5}, "tokens": [0], "text": "a", "task": "math"},
    {"obs": [2, 3], "next": {"reward": 1.5}, "tokens": [0, 1], "text": "b", "task": "math"},
]


@pytest.fixture
def rollout(torch, tensordict):
    fields = {
        "obs": torch.arange(4).reshape(2, 2),
        "next": {"reward": torch.tensor([0.5, 1.5])},
        "tokens": torch.nested.nested_tensor([torch.arange(1), torch.arange(2)], layout=torch.jagged),
        "text": tensordict.NonTensorStack("a", "b"),
        "task": "math",
    }
    return tensordict.TensorDict(fields, [2])


def plain(value):
    if isinstance(value, Batch):
        return plain(value.records())
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list):
        return [plain(item) for item in value]
    return value.tolist() if hasattr(value, "tolist") else value


@needs_torch
def test_a_tensordict_is_one_record_for_each_row(open_buffer, rollout):
    buffer = open_buffer()
    assert buffer.write(rollout, priority=rollout["next", "reward"], episode=rollout["text"]).tolist() == [
        0,
        1,
    ]
    buffer.write(rollout[0])
    buffer.write([rollout[1]])
    with buffer.writer(max_age=60) as writer:
        writer.write(rollout, group=rollout.get("text"), group_size=1)
        rollout["obs"].zero_()
    assert plain(stored(buffer)) == ROWS * 3


@needs_torch
def test_a_tensordict_is_columns(rollout):
    assert plain(Batch(rollout)) == plain(Batch.from_records(rollout)) == ROWS
    assert plain(Batch({"step": rollout})) == [{"step": row} for row in ROWS]
    assert plain(Batch({"n": [0, 0]}).with_columns(**dict(rollout.items()))) == [
        row | {"n": 0} for row in ROWS
    ]
    with pytest.raises(RecordError, match="ids"):
        rollstore.open().delete(rollout[0])
    assert Batch({"text": rollout.get("text"), "task": rollout.get("task")})["task"] == ["math"] * 2


def test_arrays_are_updates(open_buffer, foreign):
    buffer = open_buffer()
    buffer.write([{"x": 0}] * 2)
    assert (
        buffer.update(foreign([1, 0], "i4"), {"y": foreign([[1], [2]], "f2"), "run": [RUN, Move.WAIT]}) == 2
    )
    batch = buffer.get(foreign([0, 1], "i4"))
    same(batch["y"], [[2], [1]], "f2")
    assert batch["run"] == ["wait", RUN_TEXT]


@needs_torch
def test_a_tensordict_is_an_update(open_buffer, rollout):
    buffer = open_buffer()
    buffer.update(buffer.write([{"n": 0}] * 2), rollout)
    assert plain(stored(buffer)) == [row | {"n": 0} for row in ROWS]


@needs_torch
def test_an_update_may_have_more_rows_than_fields(open_buffer, rollout):
    buffer = open_buffer()
    rows = rollout.select("next")[[0, 1, 0, 1, 0]]
    assert buffer.update(buffer.write([{"n": 0}] * 5), rows) == 5
    assert [record["next"]["reward"] for record in plain(stored(buffer))] == [0.5, 1.5, 0.5, 1.5, 0.5]


@needs_torch
def test_a_tensordict_inside_a_record_stays_whole(open_buffer, rollout):
    buffer = open_buffer()
    buffer.write({"steps": rollout})
    columns = {name: [row[name] for row in ROWS] for name in ROWS[0]} | {"next": {"reward": [0.5, 1.5]}}
    assert plain(stored(buffer)) == [{"steps": columns}]


@needs_torch
def test_only_the_first_batch_dimension_counts_records(open_buffer, torch, tensordict):
    buffer = open_buffer()
    steps = tensordict.TensorDict({"x": torch.arange(6).reshape(2, 3), "task": "a"}, [2, 3])
    assert len(buffer.write(steps[:0])) == 0
    buffer.write(steps)
    assert plain(stored(buffer)) == [{"x": x, "task": ["a"] * 3} for x in ([0, 1, 2], [3, 4, 5])]


@needs_torch
def test_a_lazy_stack_keeps_what_its_rows_do_not_share(open_buffer, torch, tensordict):
    buffer, rows = open_buffer(), [{"x": [1], "only": [5]}, {"x": [2, 3]}]
    parts = [tensordict.TensorDict({name: torch.tensor(v) for name, v in row.items()}, []) for row in rows]
    stack = tensordict.lazy_stack(parts)
    buffer.write(stack)
    assert plain(stored(buffer)) == rows
    assert plain(Batch({"step": stack})) == [{"step": row} for row in rows]
    for uneven in (stack, tensordict.lazy_stack([part.select("x") for part in parts])):
        with pytest.raises(RecordError, match="field 'steps'"):
            buffer.write({"steps": uneven})


@needs_torch
def test_a_tensorclass_and_an_unbatched_tensor(open_buffer, torch, tensordict):
    @tensordict.tensorclass
    class Step:
        x: torch.Tensor
        task: str

    buffer, steps = open_buffer(), Step(torch.arange(2), "a", batch_size=[2])
    buffer.write(steps)
    buffer.write(steps[0])
    buffer.write(tensordict.TensorDict({"x": tensordict.UnbatchedTensor(torch.tensor([7, 8]))}, [2]))
    assert plain(stored(buffer)) == [{"x": x, "task": "a"} for x in (0, 1, 0)] + [{"x": [7, 8]}] * 2
    assert Batch(steps)["x"].tolist() == [0, 1]


@needs_torch
def test_to_tensordict_gives_back_what_was_written(open_buffer, torch, rollout):
    buffer = open_buffer()
    buffer.write(rollout)
    batch = stored(buffer)
    back = batch.to_tensordict("cpu", torch.bfloat16)
    assert (back.batch_size, back["next"].batch_size, back.device.type) == ((2,), (2,), "cpu")
    assert (back["obs"].dtype, back["next", "reward"].dtype) == (torch.int64, torch.bfloat16)
    assert (back["tokens"].layout, back[1]["tokens"].tolist(), back[1]["text"]) == (torch.jagged, [0, 1], "b")
    assert plain(Batch(back)) == ROWS
    assert batch.select([]).to_tensordict().batch_size == (0,)


@needs_torch
@pytest.mark.usefixtures("tensordict")
def test_to_tensordict_keeps_what_is_no_tensor():
    rows = [
        {"list": [1, 2], "gap": 1.0, "shapes": np.ones((1, 2)), "names": np.array(["a"]), "by": {1: b"x"}},
        {"list": [3, 4], "gap": None, "shapes": np.ones((2, 1)), "names": np.array(["b"]), "by": {}},
    ]
    back = Batch.from_records(rows).to_tensordict()
    assert back.batch_size == (2,)
    assert plain(Batch(back)) == plain(rows)
