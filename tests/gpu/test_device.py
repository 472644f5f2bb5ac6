"""A buffer on a device must give just what a plain buffer with the same seed gives."""

import asyncio
import contextlib
import gc
import pickle
import subprocess
import sys
import threading
import time

import ml_dtypes
import numpy as np
import pytest

import rollstore
from rollstore import Batch
from rollstore._payloads import device_frames
from rollstore._records import foreign
from rollstore.strategies import Prioritized
from rollstore.units import Episodes, NStep, Slices, Window

pytestmark = pytest.mark.torch

UNITS = [None, NStep(3, 0.9), Slices(2), Slices(4, pad=True), Window({"obs": [-1, 0], "reward": [0, 1]})]


def same(left, right):
    assert type(left) is type(right)
    if isinstance(left, dict):
        assert list(left) == list(right)
        left, right = list(left.values()), list(right.values())
    if isinstance(left, list):
        for pair in zip(left, right, strict=True):
            same(*pair)
    elif isinstance(left, np.ndarray | np.generic):
        assert (left.dtype, left.shape, left.tobytes()) == (right.dtype, right.shape, right.tobytes())
    else:
        assert left == right


def same_batches(batch, expected, device):
    def on_host(value):
        if isinstance(value, dict):
            return {name: on_host(item) for name, item in value.items()}
        if isinstance(value, list):
            return [on_host(item) for item in value]
        return foreign.array_of(value) if hasattr(value, "is_cuda") else value

    fields = batch.to_torch()
    assert all(value.device.type == device for value in fields.values() if hasattr(value, "is_cuda"))
    same(on_host(fields), on_host(expected.to_torch()))
    same(batch.records(), expected.records())
    for name in ("ids", "weights", "priorities", "uses", "episodes", "offsets"):
        np.testing.assert_allclose(getattr(batch, name), getattr(expected, name), rtol=1e-12)


def as_tensors(torch, device, columns):
    return {
        name: as_tensors(torch, device, value) if isinstance(value, dict) else torch.tensor(value).to(device)
        for name, value in columns.items()
    }


def steps(rng, time, envs, axis=0):
    """One step of each environment. Stacks overlap, and rewards are whole, so that sums are exact enough."""

    def stack(first):
        seeds = [np.random.default_rng([env, first + each]) for env in range(envs) for each in range(3)]
        frames = np.reshape([seed.integers(0, 255, (8, 9), np.uint8) for seed in seeds], (envs, 3, 8, 9))
        return np.ascontiguousarray(np.moveaxis(frames, 1, axis % 3 + 1))

    return {
        "obs": stack(time),
        "action": {"push": rng.random((envs, 2), np.float32), "gear": rng.integers(5, size=envs)},
        "reward": rng.integers(-4, 5, envs).astype(np.float32),
        "next_obs": stack(time + 1),
        "terminated": rng.random(envs) < 0.1,
    }


@pytest.mark.parametrize("axis", [None, 0, -1])
@pytest.mark.parametrize("evict", ["oldest", "lowest_priority"])
def test_a_training_run_matches_a_plain_buffer(torch, device, axis, evict, tmp_path, monkeypatch):
    monkeypatch.setattr(device_frames, "_LEAST_BLOCK_BYTES", 500)  # for frames in many blocks
    settings = {"capacity": 50, "on_full": "evict", "evict": evict, "seed": 3}
    frames = {} if axis is None else {"frames": {"obs": axis}}
    ours, plain = rollstore.open(device=device, **settings, **frames), rollstore.open(**settings)
    rng = np.random.default_rng(0)
    for turn in range(40):
        columns = steps(rng, turn, 4, axis or 0)
        given = as_tensors(torch, device, columns) if turn % 3 else columns
        same(
            ours.write(Batch(given), episode=np.arange(4)), plain.write(Batch(columns), episode=np.arange(4))
        )
        if turn < 6:
            continue
        read = {"unit": UNITS[turn % 5], "strategy": Prioritized() if turn % 2 else "uniform", "timeout": 0}
        batch, expected = ours.sample(7, **read), plain.sample(7, **read)
        same_batches(batch, expected, device)
        priorities = rng.random(7) + 1
        ours.update_priorities(batch.ids, torch.tensor(priorities, device=device))
        plain.update_priorities(batch.ids, priorities)
        if turn % 4 == 0:
            new = {"reward": np.arange(7, dtype=np.float32)}
            new |= {} if turn % 8 else {"value": rng.random(7), "obs": steps(rng, 99, 7, axis or 0)["obs"]}
            assert ours.update(batch.ids, as_tensors(torch, device, new)) == plain.update(batch.ids, new)
    ours.snapshot(tmp_path / "ours")
    plain.snapshot(tmp_path / "plain")
    again = rollstore.restore(tmp_path / "ours", device=device)
    same_batches(again.sample(9), rollstore.restore(tmp_path / "plain").sample(9), device)
    same(next(rollstore.restore(tmp_path / "ours").scan(50)).records(), next(plain.scan(50)).records())
    read = {"unit": Episodes(), "partial": True, "timeout": 0}
    same_batches(ours.take(50, **read), plain.take(50, **read), device)


@pytest.mark.parametrize("disturbance", [None, "delete", "empty", "grow", "mark"])
def test_a_ring_of_slots_is_read_right_whatever_breaks_it(device, disturbance):
    buffer, rng = rollstore.open(device=device, capacity=23, on_full="evict"), np.random.default_rng(0)
    pools, written = buffer._handle.engine.replica.payloads._pools, 0
    for turn in range(60):
        count = int(rng.integers(1, 9))
        buffer.write(Batch({"id": np.arange(written, written := written + count)}))
        if turn == 30:
            assert pools._ring is not None
            {
                "delete": lambda ids: buffer.delete(ids[5:7]),
                "empty": lambda ids: buffer.take(len(ids)),
                "grow": lambda _: buffer.reconfigure(capacity=40),
                "mark": lambda _: (buffer.mark("here"), buffer.take(9)),
            }.get(disturbance, len)(next(buffer.scan(99)).ids)
        for batch in buffer.scan(99):
            assert batch["id"].tolist() == batch.ids.tolist()


def test_values_of_every_kind_come_back_as_written(device):
    ours, plain = rollstore.open(device=device, seed=0), rollstore.open(seed=0)
    dtypes = ["?", "u2", "u4", "u8", "f2", "c8", "c16", ">f4", "M8[s]", "S3"]
    dtypes += [ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn]
    for number in range(40):
        record = {f"as {np.dtype(each)}": (np.arange(3) + number % 9).astype(each) for each in dtypes}
        record |= {"text": "é" * number, "tokens": np.arange(number % 5), "number": number, "none": None}
        record |= {"empty": np.zeros((0, 2)), "flat": np.array(1.5), "backwards": np.arange(4.0)[::-1]}
        record |= {f"rare {number}": 1.0} if number > 15 else {}  # more layouts than there are pools
        for buffer in (ours, plain):
            buffer.write([record, record])
            buffer.update([number], {"number": [-number]})
            buffer.delete([number - 7])
        same(ours.sample(6).records(), plain.sample(6).records())
    same(next(ours.scan(99)).records(), next(plain.scan(99)).records())


@pytest.mark.parametrize("name", ["bfloat16", "float8_e4m3fn", "uint16", "complex64", "bool"])
def test_tensors_of_odd_kinds_are_stored(torch, device, name):
    buffer = rollstore.open(device=device, capacity=3, on_full="evict")
    source = torch.arange(12.0, device=device, requires_grad=True).view(3, 4) * 1
    values = source.to(getattr(torch, name)).T[:2]
    with torch.inference_mode():
        buffer.write(Batch({"x": values}))
    buffer.write([{"x": row} for row in values])
    found = buffer.take(3).to_torch()["x"]
    assert not found.requires_grad
    same(foreign.array_of(found), foreign.array_of(values)[[1, 0, 1]])


@pytest.mark.parametrize("frames", [None, {"obs": 0}])
def test_tensors_never_pass_through_the_host(torch, device, frames, monkeypatch):
    copied, real = [], foreign._from_tensor
    monkeypatch.setattr(foreign, "_from_tensor", lambda tensor: copied.append(tensor.dtype) or real(tensor))
    buffer = rollstore.open(device=device, frames=frames, fields={"reward": "float32"})
    rng, keys = np.random.default_rng(0), np.arange(4)
    given = [as_tensors(torch, device, steps(rng, turn, 4)) for turn in range(9)]
    for columns in given[:6]:
        buffer.write(Batch(columns), episode=keys)
    buffer.acquire()
    with buffer.writer() as writer:
        for columns in given[6:]:
            writer.write(Batch(columns), episode=keys)
    for unit in UNITS:
        batch = buffer.sample(5, unit=unit, strategy="prioritized")
        for part in (batch, batch.select([0, 2]), rollstore.mix([(buffer, 1), (buffer, 1)]).sample(4)):
            assert part.to_torch()["obs"].device.type == device
    assert set(copied) == {torch.bool}  # the end flags, which decide the episodes
    copied.clear()
    buffer.write({"obs": given[0]["obs"][0], "deep": {"reward": given[0]["reward"][0]}, "note": "text"})
    buffer.write(Batch.from_block({"obs": torch.stack([each["obs"] for each in given])}))
    buffer.update([0, 1, 2, 3], {"reward": given[1]["reward"]})
    buffer.update([0, 1, 2, 3], {"value": given[1]["reward"]})
    assert torch.equal(buffer.take(4).to_torch()["value"], given[1]["reward"])
    assert not copied


def test_the_buffer_shares_no_memory_with_its_callers(torch, device):
    buffer, source = rollstore.open(device=device), torch.ones(2, 3, device=device)
    batch = Batch({"x": source})
    source += 1
    buffer.write(batch)
    batch["x"][:] = 5
    buffer.get([0, 1]).to_torch()["x"].zero_()
    read = buffer.get([0, 1])
    read["x"][0] = 7  # an edit of a batch shows in its tensors, as on the host
    assert read.to_torch()["x"].tolist() == [[7] * 3, [1] * 3]
    assert read.to_torch()["x"].device.type == read.to_tensordict()["x"].device.type == device


def test_a_batch_of_tensors_is_a_batch_of_arrays_everywhere_else(torch, device, storage, opened):
    expected = np.arange(6, dtype=np.float32).reshape(3, 2)

    def batch():
        return Batch({"x": torch.tensor(expected, device=device)})

    assert batch().to_torch()["x"].is_cpu
    same(pickle.loads(pickle.dumps(batch()))["x"], expected)
    buffer = opened(rollstore.open(storage))
    buffer.write(batch())
    same(buffer.take(3)["x"], expected)


def test_frames_are_held_once_and_freed(torch, device):
    buffer = rollstore.open(device=device, frames={"obs": 0}, capacity=20, on_full="error")
    rng = np.random.default_rng(0)
    for turn in range(10):
        buffer.write(Batch(steps(rng, turn, 2)))
    framed = buffer._handle.engine.replica.payloads._framed
    assert framed.frame_bytes == 2 * 13 * 72
    with pytest.raises(rollstore.FullError):
        buffer.write(Batch(steps(rng, 50, 2)))
    buffer.take(20)
    assert framed.frame_bytes == 0


def test_frames_with_equal_digests_stay_apart(device, monkeypatch):
    monkeypatch.setattr(
        device_frames.DeviceFramePool, "_digests_of", lambda _, frames: np.zeros(len(frames), np.int64)
    )
    buffer = rollstore.open(device=device, frames={"obs": 0}, capacity=4, on_full="evict")
    for turn in range(9):
        columns = steps(np.random.default_rng(0), turn, 2)
        same(buffer.get(buffer.write(Batch(columns)))["next_obs"], columns["next_obs"])


def test_a_write_that_waits_keeps_its_values(torch, device):
    async def run():
        async with rollstore.open_async(device=device, capacity=2, frames={"x": None}) as queue:
            await queue.write(Batch({"x": torch.zeros(2, 64, device=device)}))
            with pytest.raises(rollstore.WaitTimeoutError):
                await queue.write(Batch({"x": torch.full((2, 64), 9.0, device=device)}), timeout=0.01)
            values = np.ones((2, 64), np.float32)
            waiting = asyncio.ensure_future(queue.write(Batch({"x": values, "y": values})))
            await asyncio.sleep(0.05)
            values[:] = 5
            await queue.mark("start")  # so that the next two records need slots of their own
            await queue.take(2)
            await waiting
            await queue.rewind("start")
            batch = await queue.take(4)
            assert batch["x"][:, 0].tolist() == [0, 0, 1, 1] and batch.get("y", 0)[:, 0].tolist() == [
                0,
                0,
                1,
                1,
            ]

    asyncio.run(run())


@contextlib.contextmanager
def failing_allocation(torch, device, skipped):
    """PyTorch runs out of memory at one of its next allocations, and at all after it."""
    from torch.utils._python_dispatch import TorchDispatchMode

    class Failing(TorchDispatchMode):
        left = skipped

        def __torch_dispatch__(self, call, types, arguments=(), keywords=None):
            result = call(*arguments, **keywords or {})
            is_new = torch.is_tensor(result) and not call.is_view and not call._schema.is_mutable
            if is_new and result.device.type == device:
                self.left -= 1
                if self.left < 0:
                    raise torch.OutOfMemoryError("CUDA out of memory")
            return result

    with Failing() as mode:
        yield mode


@pytest.mark.parametrize("frames", [None, {"obs": 0}])
@pytest.mark.parametrize("change", ["write", "new layout", "overwrite", "add a field", "ack", "lease"])
def test_running_out_of_memory_anywhere_loses_nothing(torch, device, frames, change):
    rng = np.random.default_rng(0)
    first, second = steps(rng, 0, 5), steps(rng, 1, 4)
    changes = {
        "write": lambda buffer, _: buffer.write(Batch(second)),
        "new layout": lambda buffer, _: buffer.write(Batch(second | {"value": np.ones(4)})),
        "overwrite": lambda buffer, _: buffer.update([0, 3], {"reward": np.float32([8, 9])}),
        "add a field": lambda buffer, _: buffer.update([0, 3], {"value": [8, 9], "obs": second["obs"][:2]}),
        "ack": lambda _, lease: lease.ack(update={"value": [1.0]}),
        "lease": lambda buffer, _: buffer.lease(2, timeout=0),
    }
    for skipped in range(999):
        settings = {
            "capacity": 6,
            "on_full": "evict",
            "max_deliveries": 1,
            "subscriptions": ["default", "log"],
        }
        ours, plain = rollstore.open(device=device, frames=frames, **settings), rollstore.open(**settings)
        leases = [each.write(Batch(first)) is None or each.lease(1) for each in (ours, plain)]
        try:
            with failing_allocation(torch, device, skipped) as failing:
                changes[change](ours, leases[0])
        except (rollstore.FullError, rollstore.BackendError) as error:
            assert "is out of memory" in str(error)
            same(next(ours.scan(9)).records(), next(plain.scan(9)).records())
            changes[change](ours, leases[0])
        changes[change](plain, leases[1])
        same(next(ours.scan(9)).records(), next(plain.scan(9)).records())
        ours.delete(range(99))
        assert not frames or ours._handle.engine.replica.payloads._framed.frame_bytes == 0
        if failing.left >= 0:
            break
    assert skipped or (device == "cpu" and change in ("write", "overwrite"))


@pytest.mark.parametrize("settings", [{}, {"capacity": 10**6}, {"frames": {"x": None}}])
def test_a_full_gpu_refuses_writes_and_keeps_what_it_has(torch, cuda, settings):
    gc.collect()
    cuda.empty_cache()
    before = cuda.memory_allocated()
    cuda.set_per_process_memory_fraction((cuda.memory_reserved() + 400e6) / cuda.mem_get_info()[1])
    try:
        buffer = rollstore.open(device="cuda", **settings)
        with pytest.raises(rollstore.FullError, match="cuda:0 is out of memory"):
            for number in range(1000):
                buffer.write({"x": np.full(1 << 18, number, np.int32)})
    finally:
        cuda.set_per_process_memory_fraction(1.0)
    assert len(buffer) == number > 100
    buffer.write({"x": np.full(1 << 18, number, np.int32)})
    assert buffer.take(number + 1).to_torch()["x"][:, -1].tolist() == list(range(number + 1))
    buffer.close()
    gc.collect()
    assert cuda.memory_allocated() <= before


def test_calls_on_different_streams_take_effect_in_order(torch, cuda):
    buffer, side = rollstore.open(device="cuda", capacity=4, on_full="evict"), cuda.Stream()
    for number in range(5):
        with cuda.stream(side):
            cuda._sleep(50_000_000)
            buffer.write(Batch({"x": torch.full((4, 9), number, device="cuda")}))
        assert buffer.sample(8).to_torch()["x"].unique().tolist() == [number]


@pytest.mark.parametrize("home", [None, "cuda"])
def test_a_writer_that_flushes_by_itself_waits_for_the_callers_stream(torch, cuda, home):
    buffer = rollstore.open(device=home)
    with buffer.writer(max_age=0.001) as writer:
        for number in range(1, 6):
            with cuda.stream(cuda.Stream()):
                cuda._sleep(200_000_000)
                writer.write(Batch({"x": torch.full((1, 9), number, device="cuda")}))
            assert buffer.take(1, timeout=30)["x"].tolist() == [[number] * 9]


def test_a_sample_sees_whole_records_beside_a_writer(torch, device):
    buffer, stop = rollstore.open(device=device, capacity=16, on_full="evict"), threading.Event()

    def write():
        for number in range(10**6):
            buffer.write({"x": torch.full((99,), number, device=device)})
            if stop.is_set():
                return

    (writer := threading.Thread(target=write)).start()
    try:
        end = time.monotonic() + 0.3
        while time.monotonic() < end:
            batch = buffer.sample(8, timeout=30)
            assert (batch["x"] == batch.ids[:, None]).all()
    finally:
        stop.set()
        writer.join()


def test_settings_that_cannot_work_are_refused(torch, tmp_path):
    for settings, message in [
        ({"device": "gpu"}, "cannot use the device 'gpu'"),
        ({"device": "cuda:99"}, "cannot use the device 'cuda:99'"),
        ({"device": "meta"}, "holds no values"),
        ({"device": "cpu", "compress": "lz4"}, "exclude each other"),
        ({"device": "cpu", "wrap_in_ray": True}, "prefetch"),
        ({"device": "cpu", "path": f"{tmp_path}/buffer.db"}, "prefetch"),
    ]:
        with pytest.raises(rollstore.ConfigError, match=message):
            rollstore.open(**settings)
    with pytest.raises(rollstore.ConfigError, match="prefetch"), rollstore.serve("queue://", device="cpu"):
        pass
    assert not list(tmp_path.iterdir())
    assert rollstore.open(device=torch.device("cpu")).write({"x": 1}).tolist() == [0]


def test_only_a_device_imports_torch():
    program = (
        "import sys, rollstore, rollstore.plugins; b = rollstore.open(); b.write({'x': 1.0}); b.sample(2); "
        "assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", program], check=True)
