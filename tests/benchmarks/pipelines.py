"""Rollouts that gain fields on their way to the trainer. One client plays every part."""

import os
import time

import numpy as np

import rollstore
from tests.benchmarks.measuring import ROLLSTORE, compare
from tests.benchmarks.workloads import check_long, long
from tests.support.ray_cluster import ray_cluster
from tests.support.transfer_queue_ports import probe_on_loopback

RECORDS, BATCH = 512, 64
WRITTEN, ADDED = ["tokens", "mask", "text", "info"], ["reward", "logprobs"]
STAGES = {"subscriptions": ["reward", "reference", "trainer"], "wait_for": {"trainer": ADDED}}


def _reward(text):
    return float(text[:8])


def _logprobs(tokens):
    return -np.asarray(tokens).astype(np.float32)


def _measured(write, add_reward, add_logprobs, read, to_records):
    records = [{name: record[name] for name in WRITTEN} for record in map(long, range(RECORDS))]

    def run():
        elapsed, numbers = 0, []
        for first in range(0, RECORDS, BATCH):
            start = time.perf_counter()
            write(records[first : first + BATCH])
            add_reward()
            add_logprobs()
            batch = read()
            elapsed += time.perf_counter() - start
            check_long(found := to_records(batch))
            numbers += [record["reward"] for record in found]
        assert sorted(numbers) == list(range(RECORDS))
        return RECORDS / elapsed

    return run


def _rollstore(buffer):
    def add_reward():
        lease = buffer.lease(BATCH, subscription="reward", fields=["text"])
        lease.ack(update={"reward": [*map(_reward, lease.batch["text"])]})

    def add_logprobs():
        lease = buffer.lease(BATCH, subscription="reference", fields=["tokens"])
        lease.ack(update={"logprobs": [*map(_logprobs, lease.batch["tokens"])]})

    def read():
        with buffer.lease(BATCH, subscription="trainer") as lease:
            return lease.batch

    return _measured(buffer.write, add_reward, add_logprobs, read, rollstore.Batch.records)


def _transfer_queue(client, partition):
    import torch
    from tensordict import NonTensorStack, TensorDict

    def jagged(arrays):
        return torch.nested.as_nested_tensor([*map(torch.from_numpy, arrays)], layout=torch.jagged)

    def write(records):
        fields = {name: jagged(r[name] for r in records) for name in ("tokens", "mask")}
        fields |= {name: NonTensorStack(*(r[name] for r in records)) for name in ("text", "info")}
        client.put(TensorDict(fields, batch_size=len(records)), partition_id=partition)

    def add_reward():
        meta = client.get_meta(["text"], BATCH, partition, task_name="reward")
        rewards = torch.tensor([*map(_reward, client.get_data(meta)["text"])])
        client.put(TensorDict({"reward": rewards}, batch_size=BATCH), meta)

    def add_logprobs():
        meta = client.get_meta(["tokens"], BATCH, partition, task_name="reference")
        logprobs = jagged(map(_logprobs, client.get_data(meta)["tokens"].unbind()))
        client.put(TensorDict({"logprobs": logprobs}, batch_size=BATCH), meta)

    def read():
        meta = client.get_meta(WRITTEN + ADDED, BATCH, partition, task_name="trainer")
        data = client.get_data(meta)
        client.clear_samples(meta)
        return data

    def to_records(data):
        columns = {name: list(data[name]) for name in WRITTEN + ADDED}
        columns["reward"] = [*map(float, columns["reward"])]
        return [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]

    return _measured(write, add_reward, add_logprobs, read, to_records)


def _client_on_our_backend(conf):
    """A cluster has one controller, so this client shares it with the default storage's."""
    from transfer_queue import TransferQueueClient
    from transfer_queue.storage.bootstrap import StorageBootstrapProvider

    import rollstore_contrib.frameworks.transfer_queue  # noqa: F401

    StorageBootstrapProvider.get_provider("Rollstore")(conf)
    client = TransferQueueClient("on-rollstore", conf.controller.zmq_info)
    client.initialize_storage_manager("Rollstore", conf.backend.Rollstore)
    return client


def run(folder, rounds):
    os.environ.setdefault("TQ_NUM_THREADS", "1")  # at its default, it warns in each call on a small machine
    # The CPUs are only Ray's bookkeeping: TransferQueue reserves one for each of its actors.
    with ray_cluster(num_cpus=4, object_store_memory=1 << 30):
        import transfer_queue

        probe_on_loopback()
        client = _client_on_our_backend(transfer_queue.init())
        buffer = rollstore.open(name="bench", wrap_in_ray=True, **STAGES)
        theirs = _transfer_queue(transfer_queue.get_client(), "default")
        contenders = {ROLLSTORE: _rollstore(buffer), "TransferQueue": theirs}
        work = "L through three stages, through Ray"
        yield from compare(work, "records/s", contenders, {"TransferQueue": 3}, rounds)
        with rollstore.serve("queue://") as server, rollstore.open(server.url, **STAGES) as served:
            contenders = {ROLLSTORE: _rollstore(served), "TransferQueue": theirs}
            yield from compare("The same through `rollstore serve`", "records/s", contenders, {}, rounds)
        contenders = {ROLLSTORE: _transfer_queue(client, "ours"), "its default storage": theirs}
        yield from compare("The same with TransferQueue's client", "records/s", contenders, {}, rounds)
        buffer.destroy()
        client.close()
        transfer_queue.close()
