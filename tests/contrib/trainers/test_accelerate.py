"""The PyTorch data sets through real Accelerate's `prepare`, on two CPU ranks and on one."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest

import rollstore

pytestmark = [pytest.mark.torch, pytest.mark.xdist_group("accelerate")]

RANK = """
import json, os, sys, torch, rollstore
from accelerate import Accelerator, DataLoaderConfiguration
from torch.utils.data import DataLoader
from rollstore_contrib.trainers.torch import QueueDataset, SampleDataset, ScanDataset

def read(dataset, prepare=True, dispatch=None, gather=False, **loader):
    accelerator = Accelerator(cpu=True, dataloader_config=DataLoaderConfiguration(dispatch_batches=dispatch))
    loader = DataLoader(dataset, **{"batch_size": None} | loader)
    try:
        batches = accelerator.prepare(loader) if prepare else loader
        values = accelerator.gather_for_metrics if gather else lambda x: x
        return [x for batch in batches for x in values(batch["x"]).flatten().tolist()]
    except rollstore.ConfigError as error:
        return str(error)
    finally:
        accelerator.wait_for_everyone()

if __name__ == "__main__":
    folder, rank, world = sys.argv[1], int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    if world > 1:  # through a file, since the usual rendezvous listens on every address
        torch.distributed.init_process_group("gloo", f"file://{folder}/group", rank=rank, world_size=world)
    named = lambda name: rollstore.open(f"sqlite:///{folder}/buffer.db", name=name)
    scan = ScanDataset(named("scan"), 4)
    seen = {
        "scan": read(scan),
        "scan, unprepared": read(scan, prepare=False),
        "scan, shuffled": read(ScanDataset(named("scan"), 4, shuffle=True)),
        "scan, forked workers": read(scan, num_workers=2),
        "scan, spawned worker": read(scan, num_workers=1, multiprocessing_context="spawn"),
        "scan, own shard": read(ScanDataset(named("scan"), 4, shard=(rank, world))),
        "scan, no dispatch": read(scan, dispatch=False, batch_size=1),
        "scan, odd": read(ScanDataset(named("odd"), 4), gather=True),
        "sample": read(SampleDataset(named("scan"), 4, batches=3)),
        "queue": read(QueueDataset(named("queue"), 4)),
        "queue, no dispatch": read(QueueDataset(named("queue"), 4), dispatch=False, batch_size=1),
        "queue, unprepared": read(QueueDataset(named("queue"), 4), prepare=False),
        "queue, on read": read(QueueDataset(named("on_read"), 4, ack="on_read"), num_workers=1),
    }
    if world == 1:  # with more, the other ranks would wait for the one that raises
        seen["ragged"] = read(QueueDataset(named("ragged"), 2, ack="on_read"))
        seen["ragged, left"] = len(named("ragged"))
    print(json.dumps(seen))
    if world > 1:
        torch.distributed.destroy_process_group()
"""
ALL = list(range(32))
WAY_OUT = "leave this loader out of accelerator.prepare()"


def run_ranks(folder, world):
    """What each rank has read in each case, or the error."""
    pytest.importorskip("accelerate")
    contents = {name: rollstore.Batch({"x": np.arange(32)}) for name in ("scan", "queue", "on_read")}
    contents["odd"] = rollstore.Batch({"x": np.arange(11)})
    contents["ragged"] = [{"x": x, "tokens": np.arange(x + 3)} for x in range(4)]
    for name, records in contents.items():
        with rollstore.open(f"sqlite:///{folder}/buffer.db", name=name) as buffer, buffer.writer() as writer:
            writer.write(records)
    (folder / "rank.py").write_text(RANK)
    shared = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo", "MASTER_ADDR": "127.0.0.1"}
    ranks = [
        subprocess.Popen(
            [sys.executable, folder / "rank.py", folder],
            stdout=subprocess.PIPE,
            env=os.environ | shared | {"RANK": str(rank), "WORLD_SIZE": str(world)},
        )
        for rank in range(world)
    ]
    try:
        seen = [json.loads(rank.communicate(timeout=240)[0].splitlines()[-1]) for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    return {case: [each[case] for each in seen] for case in seen[0]}


@pytest.fixture(scope="module")
def two(tmp_path_factory):
    return run_ranks(tmp_path_factory.mktemp("two"), 2)


@pytest.fixture(scope="module")
def one(tmp_path_factory):
    return run_ranks(tmp_path_factory.mktemp("one"), 1)


@pytest.mark.parametrize(
    "case",
    [
        "scan",
        "scan, unprepared",
        "scan, shuffled",
        "scan, forked workers",
        "scan, spawned worker",
        "queue, on read",
    ],
)
def test_two_ranks_get_half_of_the_records_each(two, one, case):
    assert [len(values) for values in two[case]] == [16, 16]
    assert sorted(two[case][0] + two[case][1]) == sorted(one[case][0]) == ALL


def test_gather_for_metrics_takes_out_what_accelerate_repeats_in_the_last_batch(two):
    assert two["scan, odd"] == [list(range(11))] * 2


def test_each_rank_gets_its_number_of_samples(two):
    assert [len(values) for values in two["sample"]] == [12, 12]
    assert two["sample"][0] != two["sample"][1]


@pytest.mark.parametrize("case", ["scan, own shard", "scan, no dispatch"])
def test_a_scan_that_would_miss_records_is_refused_on_every_rank(two, one, case):
    assert all(WAY_OUT in message for message in two[case])
    assert one[case] == [ALL]


@pytest.mark.parametrize("world", ["one", "two"])
def test_a_queue_is_refused_before_it_takes_anything_and_works_unprepared(request, world):
    seen = request.getfixturevalue(world)
    assert all(WAY_OUT in message for message in seen["queue"] + seen["queue, no dispatch"])
    assert sorted(x for values in seen["queue, unprepared"] for x in values) == ALL


def test_ragged_records_are_refused_and_not_cut(one):
    assert "pad them in transform" in one["ragged"][0]
    assert one["ragged, left"] == [4]
