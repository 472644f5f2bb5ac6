"""Shared frames, compression, and samples beyond the cache."""

import itertools

import numpy as np
import psutil

import rollstore
from rollstore import Batch
from tests.benchmarks.measuring import ROLLSTORE, Row, compare, compare_costs, cpu_per_call, in_new_process
from tests.benchmarks.workloads import check_columns

FRAME_BYTES = 84 * 84
PLAYED, STEPS = 6_000, 50_000
RECORDS = 200_000


def pong():
    """The 84 by 84 grey frames of each game of random play, with four emulator frames to a step."""
    import ale_py
    from PIL import Image

    ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
    game, rng = ale_py.ALEInterface(), np.random.default_rng(0)
    game.setInt("random_seed", 0)
    game.setInt("frame_skip", 4)
    game.loadROM(ale_py.roms.get_rom_path("pong"))
    actions, games = game.getMinimalActionSet(), [[]]
    for _ in range(PLAYED):
        game.act(actions[rng.integers(len(actions))])
        games[-1].append(np.asarray(Image.fromarray(game.getScreenGrayscale()).resize((84, 84), Image.BOX)))
        if game.game_over():
            game.reset_game()
            games.append([])
    return [np.array(frames) for frames in games if len(frames) > 4]


def steps(games, count, axis=0):
    """The games again and again. Each frame is stamped, so that only neighbouring steps share any."""

    def endless():
        first = 0
        for frames in itertools.cycle(games):
            for at in range(len(frames) - 4):
                five = frames[at : at + 5].copy()  # copies of whole games would count as the buffer's memory
                five[:, 0, :4] = np.arange(first + at, first + at + 5, dtype="<u4")[:, None].view(np.uint8)
                yield {
                    "obs": np.moveaxis(five[:4], 0, axis),
                    "action": at % 6,
                    "reward": float(first + at),
                    "next_obs": np.moveaxis(five[1:], 0, axis),
                    "terminated": at == len(frames) - 5,
                }
            first += len(frames)

    return itertools.islice(endless(), count)


def check_stamps(batch, axis=0):
    for ahead, name in enumerate(["obs", "next_obs"]):
        stamps = np.moveaxis(batch[name], axis % 3 + 1, 1)[:, :, 0, :4].copy().view("<u4")[..., 0]
        assert (stamps == batch["reward"].reshape(-1, 1) + ahead + np.arange(4)).all()


def filled(games, count, axis=0, **settings):
    buffer = rollstore.open("queue://", capacity=count, on_full="evict", frames={"obs": axis}, **settings)
    for step in steps(games, count, axis):
        buffer.write(step, episode=0)
    check_stamps(buffer.sample(32), axis)
    return buffer


def filled_cpprb(games, count):
    import cpprb

    fields = {"obs": {"shape": (84, 84, 4), "dtype": np.uint8}, "action": {}, "reward": {}, "terminated": {}}
    buffer = cpprb.ReplayBuffer(count, fields, next_of="obs", stack_compress="obs")
    for step in steps(games, count, -1):
        buffer.add(**step)
        if step["terminated"]:
            buffer.on_episode_end()
    return buffer


def _kilobytes_a_step(fill, games, settings):
    fill(games, 1000, **settings)  # loads the code
    before = psutil.Process().memory_info().rss
    buffer = fill(games, STEPS, **settings)
    assert len(buffer.sample(1)["obs"]) == 1
    return (psutil.Process().memory_info().rss - before) / STEPS / 1e3


def in_memory(games):
    work, ours = "Memory for a Pong step with `frames`", in_new_process(_kilobytes_a_step, filled, games, {})
    yield Row(work, "the bound", "kB", [ours], [7.5], 1, True)
    yield Row(
        work, "cpprb", "kB", [ours], [in_new_process(_kilobytes_a_step, filled_cpprb, games, {})], None, True
    )
    for method in ("lz4", "zstd"):
        ours = in_new_process(_kilobytes_a_step, filled, games, {"compress": method})
        yield Row(f"{work} and {method}", "the bound", "kB", [ours], [2], 1, True)


def on_sqlite(games, folder):
    for method in (None, "lz4"):
        path = folder / f"pong-{method}.db"
        with rollstore.open(path, frames={"obs": 0}, compress=method, cache_bytes=0) as buffer:
            with buffer.writer() as writer:
                for step in steps(games, PLAYED):
                    writer.write(step, episode=0)
            check_stamps(buffer.sample(32))
        work = f"SQLite file for a Pong step with `frames`{f' and {method}' if method else ''}, by `writer()`"
        size = path.stat().st_size / PLAYED / 1e3
        yield Row(work, "one frame", "kB", [size], [FRAME_BYTES / 1e3], None if method else 1.5, True)


def sampling(games, rounds):
    ours, theirs = filled(games, 20_000, -1), filled_cpprb(games, 20_000)
    contenders = {
        ROLLSTORE: cpu_per_call(lambda: ours.sample(32), 300, lambda batch: check_stamps(batch, -1)),
        "cpprb": cpu_per_call(lambda: theirs.sample(32), 300),
    }
    return compare("Sample 32 Pong steps with `frames`", "µs", contenders, {"cpprb": 1}, rounds)


def _write_rollouts(target, prompts):
    rng, before = np.random.default_rng(0), psutil.Process().memory_info().rss
    with rollstore.open(target, frames={"images": None}) as buffer:
        for prompt in range(prompts):
            image = rng.integers(0, 256, (448, 448, 3), np.uint8)
            rollouts = [
                {"images": [image.copy()], "tokens": np.arange(500 + n, dtype=np.int32)} for n in range(8)
            ]
            ids = buffer.write(rollouts, group=prompt, group_size=8)
        assert all((record["images"][0] == image).all() for record in buffer.get(ids).records())
        return psutil.Process().memory_info().rss - before


def rollouts(folder):
    prompts, image, path = 300, 448 * 448 * 3 / 1e3, folder / "rollouts.db"
    _write_rollouts(path, prompts)
    sizes = {"memory": in_new_process(_write_rollouts, "queue://", prompts), "SQLite": path.stat().st_size}
    for place, size in sizes.items():  # the tokens and the last batch come on top of the one copy
        yield Row(
            f"8 rollouts with one image, {place}",
            "the image",
            "kB",
            [size / prompts / 1e3],
            [image],
            1.2,
            True,
        )


def record(numbers):
    """Of 302 bytes."""
    reward = np.asarray(numbers, np.float32)
    return {
        "obs": reward[:, None] + np.arange(32, dtype=np.float32),
        "action": reward[:, None] - np.arange(10, dtype=np.float32),
        "reward": reward,
        "next_obs": reward[:, None] - np.arange(32, dtype=np.float32),
        "terminated": reward % 100 == 99,
        "truncated": reward % 1000 == 500,
    }


def kilobytes_read(buffer):
    """For one sample: what system calls read, and what the backend copies out of the mapped file."""
    backend, copied = buffer._handle.engine.replica.backend, []
    load_ranges = backend.load_ranges

    def counted(ranges):
        found = load_ranges(ranges)
        copied.extend(map(len, found.values()))
        return found

    backend.load_ranges, before = counted, psutil.Process().io_counters().read_chars
    for _ in range(20):
        buffer.sample(256)
    del backend.load_ranges
    return (psutil.Process().io_counters().read_chars - before + sum(copied)) / 20 / 1e3


def beyond_the_cache(folder, rounds):
    path, rng, maps = folder / "small.db", np.random.default_rng(0), {}
    with rollstore.open(path) as buffer:
        for numbers in np.split(np.arange(RECORDS), RECORDS // 1000):
            buffer.write(Batch(record(numbers)))
        size = buffer.stats()["bytes"]
    for name, values in record(np.arange(RECORDS)).items():
        np.save(folder / f"{name}.npy", values)
        maps[name] = np.load(folder / f"{name}.npy", mmap_mode="r")

    def from_maps():
        rows = rng.integers(RECORDS, size=256)
        return {name: values[rows] for name, values in maps.items()}

    def timed(sample):
        return cpu_per_call(sample, 100, lambda batch: check_columns(batch, record))

    with (
        rollstore.open(path, cache_bytes=size // 10) as tenth,
        rollstore.open(path, cache_bytes=size * 9 // 10) as most,
        rollstore.open(path, cache_bytes=2 * size) as whole,
        rollstore.open(path, cache_bytes=size // 10, options={"mmap_bytes": 0}) as unmapped,
    ):
        work, batch = "Sample 256 of 302 B on SQLite, cache a tenth", [256 * size / RECORDS / 1e3]
        calls = timed(lambda: tenth.sample(256)), timed(from_maps)
        yield compare_costs(work, "a memory map", "µs", *calls, 20, rounds)
        yield Row(f"{work}: read", "the batch", "kB", [kilobytes_read(tenth)], batch, 10, True)
        unmapped.sample(256)
        yield Row(
            f"{work}: read without the map", "the batch", "kB", [kilobytes_read(unmapped)], batch, None, True
        )
        calls = timed(lambda: most.sample(256)), timed(lambda: whole.sample(256))
        yield compare_costs("Sample 256 of 302 B on SQLite, cache 0.9", "all cached", "µs", *calls, 5, rounds)


def run(folder, rounds):
    games = pong()
    yield from in_memory(games)
    yield from on_sqlite(games, folder)
    yield from sampling(games, rounds)
    yield from rollouts(folder)
    yield from beyond_the_cache(folder, rounds)
