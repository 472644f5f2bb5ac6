"""`rollstore import`: its speed on a CSV of numbers, and its peak memory at ten times the size."""

import time

import numpy as np

import rollstore
from rollstore_contrib.data import export_data, import_data
from tests.benchmarks import import_memory
from tests.benchmarks.measuring import Row, compare_costs

CSV_ROWS = 200_000
IMAGE_STEPS, EPISODE_STEPS = 2_000, 100


def _write_csv(path, count, steps_named=True):
    """Transitions with a column for each component. Returns the sum of the rewards."""
    import pyarrow.csv

    rng, steps = np.random.default_rng(0), np.arange(count)
    observations, rewards = rng.standard_normal((17, count + 1)), rng.integers(0, 100, count) / 8
    columns = {f"obs_{n}": values[:-1] for n, values in enumerate(observations)}
    columns |= {f"action_{n}": values for n, values in enumerate(rng.standard_normal((6, count)))}
    columns |= {f"next_obs_{n}": values[1:] for n, values in enumerate(observations)}
    columns |= {"reward": rewards, "terminated": steps % 1000 == 999, "episode": steps // 1000}
    if not steps_named:  # then it is a table like any other, whose records hold Python's numbers
        columns = {name.replace("obs", "x"): values for name, values in columns.items()}
    pyarrow.csv.write_csv(pyarrow.table(columns), path)
    return rewards.sum()


def _csv_speed(folder, rounds, steps_named):
    import pyarrow.csv

    path = folder / "steps.csv"
    rewards = _write_csv(path, CSV_ROWS, steps_named)

    def ours():
        with rollstore.open() as buffer:
            start = time.process_time()
            import_data(path, buffer)
            elapsed = time.process_time() - start
            assert sum(batch["reward"].sum() for batch in buffer.scan(50_000)) == rewards
        return elapsed

    def theirs():
        start = time.process_time()
        assert pyarrow.csv.read_csv(path, pyarrow.csv.ReadOptions(use_threads=False)).num_rows == CSV_ROWS
        return time.process_time() - start

    work = (
        f"CPU time to import a CSV of {CSV_ROWS:,} {'steps' if steps_named else 'other rows'} of 43 numbers"
    )
    return compare_costs(work, "pyarrow.csv.read_csv", "s", ours, theirs, 3, rounds)


def _write_images(path, count, format):
    """Steps with an image of 12 KB, through the exports."""
    rng = np.random.default_rng(0)
    with rollstore.open(path.with_suffix(".db")) as buffer:
        for _ in range(count // EPISODE_STEPS):
            images, steps = (
                rng.integers(0, 256, (EPISODE_STEPS + 1, 64, 64, 3), np.uint8),
                np.arange(EPISODE_STEPS),
            )
            columns = {"obs": images[:-1], "next_obs": images[1:], "action": steps, "reward": steps / 8}
            buffer.write(rollstore.Batch(columns | {"terminated": steps == EPISODE_STEPS - 1}))
        export_data(buffer, path, format=format, settings={"fps": 10} if format == "lerobot" else {})


def _peak(folder, format, count):
    path = folder / f"{format}-{count}"
    _write_csv(path, count) if format == "csv" else _write_images(path, count, format)
    report, peak = import_memory.peak_of_import(path, folder / f"{path.name}-imported.db")
    assert report["records"] == count, report
    for file in folder.glob("*.db*"):
        file.unlink()
    return peak / 1e6


def run(folder, rounds):
    for steps_named in (True, False):
        yield _csv_speed(folder, rounds, steps_named)
    for format in ("csv", "minari", "lerobot", "robomimic"):
        count, what = (CSV_ROWS // 2, "rows") if format == "csv" else (IMAGE_STEPS, "steps with images")
        larger, smaller = (_peak(folder, format, times * count) for times in (10, 1))
        work = f"Peak memory to import {10 * count:,} {what} from {format} into SQLite"
        yield Row(work, "a tenth as many", "MB", [larger], [smaller], 1.25, is_cost=True)
