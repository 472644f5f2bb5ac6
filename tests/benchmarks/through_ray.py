"""Rollouts through a Ray actor, beside ray.util.queue and TransferQueue. One client writes, then reads."""

import collections
import statistics
import time

import rollstore
from tests.benchmarks.measuring import ROLLSTORE, Row, attempt, compare
from tests.benchmarks.workloads import check_long, long
from tests.support.ray_cluster import ray_cluster
from tests.support.transfer_queue_ports import probe_on_loopback

RECORDS, BATCH = 1024, 64
ACTOR_BUDGET = 100  # µs for a record


def _measured(write_all, read, size, to_records=list):
    records = [*map(long, range(RECORDS))]
    writes = [records[start : start + size] for start in range(0, RECORDS, size)]

    def run():
        start = time.perf_counter()
        write_all(writes)
        elapsed, numbers = time.perf_counter() - start, []
        for _ in range(RECORDS // BATCH):  # like a trainer, it holds one batch at a time
            start = time.perf_counter()
            batch = read()
            elapsed += time.perf_counter() - start
            check_long(found := to_records(batch))
            numbers += [record["reward"] for record in found]
        assert sorted(numbers) == list(range(RECORDS))
        return RECORDS / elapsed

    return run


def _each(write):
    return lambda writes: collections.deque(map(write, writes), maxlen=0)


def _rollstore(buffer, size):
    def through_writer(writes):
        with buffer.writer() as writer:
            _each(writer.write)(writes)

    def read():
        with buffer.lease(BATCH) as lease:
            return lease.batch

    return _measured(
        _each(buffer.write) if size == BATCH else through_writer, read, size, rollstore.Batch.records
    )


def _with_actor_cost(run, name, costs):
    """Adds to `costs` the CPU time of all the actor's threads, in µs for a record."""
    import ray

    def cpu_seconds():
        return ray.get(ray.get_actor(f"rollstore:{name}").__ray_call__.remote(lambda _: time.process_time()))

    def measured():
        before, rate = cpu_seconds(), run()
        costs.append((cpu_seconds() - before) / RECORDS * 1e6)
        return rate

    return measured


def _actor_row(costs):
    """Two cores cannot show scaling, but the one actor bounds it."""
    rate = f"{round(1e6 / statistics.median(costs), -2):,.0f}"
    work = f"L in 64s through Ray: the actor's CPU for a record, which allows {rate} a second on paper"
    return Row(work, "its budget", "µs", costs, [ACTOR_BUDGET] * len(costs), 1, is_cost=True)


def _ray_queue(queue, size):
    return _measured(_each(queue.put_nowait_batch), lambda: queue.get_nowait_batch(BATCH), size)


def _bare_actor():
    """The floor: it keeps each write as it came, and acknowledges nothing."""
    import ray

    @ray.remote(num_cpus=0)
    class Shelf(collections.deque):
        def put(self, records):
            self.append(records)

        def get(self):
            return self.popleft()

    shelf = Shelf.remote()
    return _measured(
        _each(lambda data: ray.get(shelf.put.remote(data))), lambda: ray.get(shelf.get.remote()), BATCH
    )


def _transfer_queue():
    import torch
    import transfer_queue
    from tensordict import NonTensorStack, TensorDict

    probe_on_loopback()
    transfer_queue.init()
    client, arrays = transfer_queue.get_client(), ("tokens", "logprobs", "mask")

    def write(records):
        fields = {
            name: torch.nested.as_nested_tensor(
                [torch.from_numpy(r[name]) for r in records], layout=torch.jagged
            )
            for name in arrays
        }
        fields |= {name: NonTensorStack(*(r[name] for r in records)) for name in ("text", "info")}
        fields["reward"] = torch.tensor([r["reward"] for r in records])
        client.put(TensorDict(fields, batch_size=len(records)), partition_id="bench")

    def read():
        meta = client.get_meta([*arrays, "reward", "text", "info"], BATCH, "bench", task_name="train")
        data = client.get_data(meta)
        client.clear_samples(meta)
        return data

    def to_records(data):
        columns = {name: list(data[name]) for name in (*arrays, "text", "info")}
        columns["reward"] = [float(reward) for reward in data["reward"]]
        return [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]

    return _measured(_each(write), read, BATCH, to_records)


def run(folder, rounds):
    # The CPUs are only Ray's bookkeeping: TransferQueue reserves one for each of its actors.
    with ray_cluster(num_cpus=4, object_store_memory=1 << 30):
        from ray.util.queue import Queue

        buffer, queue = rollstore.open(wrap_in_ray=True, name="bench"), Queue()
        peers, failures = attempt({"TransferQueue": _transfer_queue})
        actor_costs = []
        contenders = {
            ROLLSTORE: _with_actor_cost(_rollstore(buffer, BATCH), "bench", actor_costs),
            "ray.util.queue": _ray_queue(queue, BATCH),
            **peers,
        }
        contenders["bare Ray actor"] = _bare_actor()
        targets = {"ray.util.queue": 1.2, "TransferQueue": 3}
        yield from compare(
            "L through Ray, writes and leases of 64", "records/s", contenders, targets, rounds, failures
        )
        yield _actor_row(actor_costs[1:])
        contenders = {ROLLSTORE: _rollstore(buffer, 8), "ray.util.queue": _ray_queue(queue, 8)}
        work = "L through Ray, writes of 8 with writer()"
        yield from compare(work, "records/s", contenders, {"ray.util.queue": 2}, rounds)
        buffer.destroy()
        if peers:
            import transfer_queue

            transfer_queue.close()
