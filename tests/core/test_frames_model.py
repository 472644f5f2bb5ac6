"""With `frames` and `compress`, reads give what was written. The model is a dict of the records by id."""

import copy
import tempfile

import ml_dtypes
import numpy as np
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import rollstore
from rollstore.strategies import Prioritized
from rollstore.units import Episodes, NStep, Slices
from tests.support.helpers import assert_same

examples = settings(max_examples=60, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck))
DTYPES = [np.uint8, np.float32, np.dtype(">i2"), ml_dtypes.bfloat16, np.bool_]
axes = st.sampled_from([0, 1, -1, 5, None])
framings = st.fixed_dictionaries(
    {
        "frames": st.dictionaries(st.sampled_from(["obs", "next_obs", "camera", "camera.left"]), axes),
        "compress": st.sampled_from([None, "lz4", "zstd"]),
    }
)
storages = st.sampled_from([("queue", 0), ("sqlite", 0), ("sqlite", 30_000), ("sqlite", 1 << 30)])


def frame(number, dtype=np.uint8, side=20):
    """Odd ones compress well, and even ones do not. Some differ from another in their last value alone."""
    pixels = np.random.default_rng(number // 4 * 2 + number % 2).integers(
        0, 3 if number % 2 else 250, (side, 20)
    )
    pixels[-1, -1] = number
    return pixels.astype(dtype)


def stack(numbers, axis=0, dtype=np.uint8):
    return np.stack([frame(number, dtype) for number in numbers], axis).astype(dtype)


few = st.integers(0, 7)
stacks = st.builds(stack, st.lists(few, min_size=4, max_size=4))
arrays = st.one_of(
    stacks,
    st.builds(
        stack, st.lists(few, min_size=1, max_size=3), st.sampled_from([0, 1, 2]), st.sampled_from(DTYPES)
    ),
    st.builds(frame, few, side=st.integers(1, 60)),
    stacks.map(lambda array: array.T),
    st.sampled_from(
        [np.zeros((0, 20)), np.array(3), np.full(100, -0.0), np.full(100, 0.0), np.full(200, np.nan)]
    ),
)
leaves = st.one_of(arrays, st.sampled_from([None, 7, "é" * 100, "e" * 200, b"e" * 200, b""]))
values = st.one_of(
    leaves, st.lists(leaves, max_size=3), st.lists(st.fixed_dictionaries({"image": leaves}), max_size=2)
)
cameras = st.one_of(values, st.fixed_dictionaries({"left": values, "right": stacks}))
records = st.one_of(
    st.fixed_dictionaries({"obs": stacks, "next_obs": stacks, "n": few}),
    st.fixed_dictionaries({"n": few}, optional={"obs": values, "camera": cameras, "other": values}),
)
actions = st.one_of(
    st.tuples(st.just("write"), st.lists(records, min_size=1, max_size=6)),
    st.tuples(st.just("write"), st.lists(records, min_size=1, max_size=2).map(lambda some: some * 3)),
    st.tuples(
        st.just("update"), few, st.sampled_from(["obs", "next_obs", "camera", "n"]), st.one_of(stacks, values)
    ),
    st.tuples(st.just("delete"), few),
    st.tuples(st.just("reconfigure"), framings),
    st.tuples(st.just("restore")),
)


def target(storage, folder, name="a"):
    kind, cache_bytes = storage
    return {"path": "queue://" if kind == "queue" else f"{folder}/{name}.db", "cache_bytes": cache_bytes}


def assert_matches(batch, model, fields=None):
    for record_id, record in zip(batch.ids.tolist(), batch.records(), strict=True):
        assert_same(record, {k: v for k, v in model[record_id].items() if fields is None or k in fields})


def spoil(value):
    if isinstance(value, np.ndarray):
        value[...] = 1
    elif isinstance(value, list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            spoil(item)


@examples
@given(storages, framings, st.lists(actions, min_size=4, max_size=12))
def test_any_records_come_back_as_they_were_written(storage, framing, script):
    with tempfile.TemporaryDirectory() as folder:
        buffer = rollstore.open(target(storage, folder), capacity=10, on_full="evict", seed=0, **framing)
        model = {}
        for turn, (action, *arguments) in enumerate(script):
            chosen = (
                sorted(model)[arguments[0] % len(model)] if model and action in ("update", "delete") else None
            )
            if action == "write":
                given_away = copy.deepcopy(arguments[0])
                model |= dict(zip(buffer.write(given_away).tolist(), arguments[0], strict=True))
                model = dict(sorted(model.items())[-10:])
                spoil(given_away)
            elif action == "reconfigure":
                buffer.reconfigure(**arguments[0])
            elif action == "restore":
                buffer.snapshot(f"{folder}/snapshot")
                buffer.close()
                buffer = rollstore.restore(f"{folder}/snapshot", target(storage, folder, turn))
            elif action == "update" and model:
                buffer.update([chosen], {arguments[1]: [arguments[2]]})
                model[chosen] = model[chosen] | {arguments[1]: arguments[2]}
            elif action == "delete" and model:
                buffer.delete([chosen])
                del model[chosen]
            if model:
                assert_matches(batch := buffer.sample(3), model)
                spoil(batch.records())
                assert_matches(buffer.sample(3, fields=["n", "obs"]), model, ["n", "obs"])
                assert_matches(batch := buffer.get(sorted(model)), model)
                assert len(batch) == len(model)
        if model:
            assert_matches(buffer.take(len(model)), model)
        if framed := getattr(buffer._handle.engine.replica.payloads, "_framed", None):
            assert framed.frame_bytes == 0
        buffer.close()


def play(events, axis):
    """Steps of three environments, with their keys. After a glitch, obs is not the last next_obs."""
    shown, count = {env: [env] * 4 for env in range(3)}, 3
    for env, event in events:
        count += 1
        before = [count + 100] * 4 if event == "glitch" else shown[env]
        after = [*before[1:], count]
        flags = {"terminated": event == "terminated", "truncated": event == "truncated"}
        shown[env] = [count + 50] * 4 if any(flags.values()) else after
        yield (
            env,
            {"obs": stack(before, axis), "next_obs": stack(after, axis), "reward": float(count), **flags},
        )


@examples
@given(
    storages,
    st.sampled_from([0, -1]),
    st.sampled_from([None, "lz4", "zstd"]),
    st.lists(
        st.tuples(st.integers(0, 2), st.sampled_from(["step"] * 5 + ["terminated", "truncated", "glitch"])),
        min_size=20,
        max_size=50,
    ),
    st.integers(1, 20),
)
def test_every_unit_gives_what_a_plain_buffer_gives(storage, axis, compress, events, per_write):
    common = {"capacity": 24, "on_full": "evict", "seed": 0}
    with (
        tempfile.TemporaryDirectory() as folder,
        rollstore.open(target(storage, folder), frames={"obs": axis}, compress=compress, **common) as shared,
        rollstore.open("queue://", **common) as plain,
    ):
        played = list(play([*events, (0, "terminated"), (0, "step"), (0, "step"), (0, "truncated")], axis))
        for start in range(0, len(played), per_write):
            keys, steps = zip(*played[start : start + per_write], strict=True)
            for buffer in (shared, plain):
                buffer.write(list(steps), episode=list(keys), priority=[step["reward"] for step in steps])
        for read in [
            {},
            {"unit": NStep(3, 0.9), "strategy": Prioritized()},
            {"unit": Slices(2), "fields": ["next_obs"]},
            {"unit": Episodes()},
        ]:
            actual, expected = shared.sample(5, **read), plain.sample(5, **read)
            assert actual.ids.tolist() == expected.ids.tolist()
            assert_same(actual.records(), expected.records())
