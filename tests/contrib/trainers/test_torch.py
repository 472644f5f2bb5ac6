import json
import subprocess
import sys
import threading

import numpy as np
import pytest

import rollstore
from rollstore.strategies import Prioritized
from rollstore.units import Groups

pytestmark = [pytest.mark.torch, pytest.mark.filterwarnings("ignore:This DataLoader will create")]


@pytest.fixture
def datasets(torch):
    from rollstore_contrib.trainers import torch as module

    return module


@pytest.fixture
def load(torch):
    return lambda dataset, **options: torch.utils.data.DataLoader(dataset, batch_size=None, **options)


def error_in_a_worker(loader):
    batches = iter(loader)
    with pytest.raises(rollstore.ConfigError) as caught:
        next(batches)
    batches._shutdown_workers()  # left to the garbage collector, this stalls a later test for 5 s
    return str(caught.value)


def filled(buffer, count):
    with buffer.writer() as writer:
        writer.write(rollstore.Batch({"x": np.arange(count)}))
    return buffer


def lists(batches):
    return [batch["x"].tolist() for batch in batches]


def values(batches):
    return [x for batch in lists(batches) for x in batch]


def test_a_scan_gives_each_record_once_whatever_workers_the_ranks_have(open_sqlite, datasets, load):
    buffer = filled(open_sqlite(), 103)
    seen = [
        x
        for rank, workers in enumerate([0, 2, 3])
        for x in values(
            load(datasets.ScanDataset(buffer, 8, shuffle=True, shard=(rank, 3)), num_workers=workers)
        )
    ]
    assert sorted(seen) == list(range(103))


def test_drop_last_gives_every_rank_as_many_full_batches(open_sqlite, datasets, load):
    buffer = filled(open_sqlite(), 63)  # the four workers own 16, 16, 16 and 15 records
    for rank in range(2):
        dataset = datasets.ScanDataset(buffer, 8, drop_last=True, shard=(rank, 2))
        assert list(map(len, lists(load(dataset, num_workers=2)))) == [8, 8]


@pytest.mark.parametrize("options", [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}])
def test_shuffles_differ_between_passes_and_follow_the_torch_seed(
    open_sqlite, datasets, load, torch, options
):
    buffer, runs = filled(open_sqlite(seed=0), 64), []
    for _ in range(2):
        torch.manual_seed(1)
        loader = load(datasets.ScanDataset(buffer, 8, shuffle=True), **options)
        runs.append([values(loader), values(loader)])
    assert runs[0] == runs[1]
    assert runs[0][0] != runs[0][1]


@pytest.mark.parametrize("mixed", [False, True])
def test_workers_and_ranks_with_one_seed_draw_different_samples(open_sqlite, datasets, load, torch, mixed):
    reader, drawn = filled(open_sqlite(seed=0), 1000), []
    if mixed:
        reader = rollstore.mix([(reader, 1), (filled(open_sqlite(name="other", seed=0), 1000), 1)])
    for rank in (0, 1, 0):
        torch.manual_seed(1)
        drawn.append(
            lists(load(datasets.SampleDataset(reader, 8, batches=5, shard=(rank, 2)), num_workers=2))
        )
    assert len({tuple(batch) for batch in drawn[0] + drawn[1]}) == 10
    assert drawn[2] == drawn[0]


def test_priorities_of_sampled_batches_can_be_updated(open_sqlite, datasets, load):
    buffer = filled(open_sqlite(), 2)
    dataset = datasets.SampleDataset(buffer, 64, batches=1, strategy=Prioritized(1, eps=0), transform=None)
    (batch,) = load(dataset, num_workers=1)
    buffer.update_priorities(batch.ids, batch["x"])
    assert values(load(dataset, num_workers=1)) == [1] * 64


def test_a_batch_whose_step_failed_is_delivered_again(open_buffer, datasets, load):
    buffer, trained = filled(open_buffer(), 10), []

    def train(fail_at):
        for batch in load(datasets.QueueDataset(buffer, 4)):
            if fail_at in batch["x"]:
                raise RuntimeError("out of memory")
            trained.append(batch["x"].tolist())

    with pytest.raises(RuntimeError, match="out of memory"):
        train(fail_at=5)
    assert len(buffer) == 6
    train(fail_at=-1)
    assert trained == [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9]]
    assert len(buffer) == 0


def test_workers_share_a_live_queue_of_groups(open_sqlite, datasets, load):
    buffer = open_sqlite(capacity=8)
    dataset = datasets.QueueDataset(buffer, 1, unit=Groups(), ack="on_read", timeout=120)
    batches = iter(load(dataset, num_workers=2))

    def produce():
        with buffer.writer() as writer:
            for group in range(20):
                writer.write([{"x": group}] * 3, group=group)

    producer = threading.Thread(target=produce)
    producer.start()
    assert sorted(lists(batches)) == [[group] * 3 for group in range(20)]
    producer.join()
    assert len(buffer) == 0


def test_workers_take_nothing_unless_they_may_acknowledge_early(open_sqlite, datasets, load):
    buffer = filled(open_sqlite(), 10)
    assert "ack='on_read'" in error_in_a_worker(load(datasets.QueueDataset(buffer, 4), num_workers=1))
    assert len(buffer) == 10


@pytest.mark.parametrize("shard", [None, (0, 2)])
def test_an_idle_queue_times_out(open_buffer, datasets, shard):
    with pytest.raises(rollstore.WaitTimeoutError):
        list(datasets.QueueDataset(open_buffer(), 4, timeout=0.7, shard=shard))


def test_a_buffer_in_memory_is_refused_in_workers(datasets, load):
    with rollstore.open() as buffer:
        assert "shared storage" in error_in_a_worker(load(datasets.ScanDataset(buffer, 2), num_workers=1))


@pytest.mark.parametrize(
    ("kind", "arguments", "message"),
    [
        ("ScanDataset", {"shard": (2, 2)}, "rank < world"),
        ("SampleDataset", {"batches": -1}, "batches"),
        ("SampleDataset", {"stratgy": "fifo"}, "stratgy"),
        ("QueueDataset", {"ack": "never"}, "never"),
    ],
)
def test_bad_arguments_are_refused_at_once(datasets, kind, arguments, message):
    with rollstore.open() as buffer, pytest.raises(rollstore.ConfigError, match=message):
        getattr(datasets, kind)(buffer, 4, **arguments)


RANK = """
import json, sys, torch, rollstore
from torch.utils.data import DataLoader
from rollstore_contrib.trainers.torch import QueueDataset, ScanDataset

if __name__ == "__main__":
    folder, rank = sys.argv[1], int(sys.argv[2])
    buffer = rollstore.open(f"sqlite:///{folder}/buffer.db")
    scan = ScanDataset(buffer, 4)
    torch.distributed.init_process_group("gloo", f"file://{folder}/group", rank=rank, world_size=2)
    loader = DataLoader(scan, batch_size=None, num_workers=1, multiprocessing_context="spawn")
    seen = {"scan": [x for batch in loader for x in batch["x"].tolist()], "queue": []}
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
    with model.join():
        for batch in DataLoader(QueueDataset(buffer, 4), batch_size=None):
            model(batch["x"].float()[:, None]).sum().backward()
            seen["queue"] += batch["x"].tolist()
    print(json.dumps(seen))
    torch.distributed.destroy_process_group()
"""


@pytest.mark.usefixtures("torch")
def test_real_ranks_split_a_scan_and_finish_an_uneven_queue(open_sqlite, tmp_path, monkeypatch):
    buffer = filled(open_sqlite(), 18)  # five batches for two ranks
    (tmp_path / "rank.py").write_text(RANK)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    ranks = [
        subprocess.Popen([sys.executable, tmp_path / "rank.py", tmp_path, str(rank)], stdout=subprocess.PIPE)
        for rank in range(2)
    ]
    try:
        seen = [json.loads(rank.communicate(timeout=240)[0].splitlines()[-1]) for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    assert [each["scan"] for each in seen] == [list(range(0, 18, 2)), list(range(1, 18, 2))]
    assert sorted(seen[0]["queue"] + seen[1]["queue"]) == list(range(18))
    assert len(buffer) == 0
