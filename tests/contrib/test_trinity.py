"""Each behaviour is tested on plain objects and through `.remote()`."""

import asyncio
import enum
import inspect
import json
import subprocess
import sys
import time
import types
import uuid
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import rollstore
from rollstore_contrib.data import import_data
from rollstore_contrib.trinity import (
    EID,
    BufferConfig,
    DBWrapper,
    Experience,
    FileWrapper,
    QueueWrapper,
    ReadStrategy,
    StorageConfig,
    StorageType,
    is_database_url,
    is_json_file,
)
from tests.support.ray_cluster import ray_cluster

pytestmark = pytest.mark.xdist_group("ray")
PATIENCE = 90


@pytest.fixture(scope="module")
def cluster():
    with ray_cluster() as started:
        yield started


class Calls:
    """The methods of a wrapper or of its actor as ordinary functions."""

    def __init__(self, wrapper):
        self.wrapper = wrapper

    def __getattr__(self, name):
        method = getattr(self.wrapper, name)
        if hasattr(method, "remote"):
            import ray

            return lambda *args, **kwargs: ray.get(method.remote(*args, **kwargs), timeout=PATIENCE)
        if inspect.iscoroutinefunction(method):
            return lambda *args, **kwargs: asyncio.run(method(*args, **kwargs))
        return method


@pytest.fixture(params=["plain", "remote"])
def make(request, tmp_path):
    remote, made = request.param == "remote", []
    if remote:
        request.getfixturevalue("cluster")

    def make(kind, train_batch_size=4, **settings):
        storage = StorageConfig(**{"name": uuid.uuid4().hex[:8], "wrap_in_ray": remote} | settings)
        config = BufferConfig(train_batch_size=train_batch_size, cache_dir=str(tmp_path / "cache"))
        plain_queue = kind is QueueWrapper and not remote
        made.append(Calls(kind(storage, config) if plain_queue else kind.get_wrapper(storage, config)))
        assert isinstance(made[-1].wrapper, kind) != remote
        return made[-1]

    yield make
    for each in made:
        each.close()
    made.clear()


def experience(number, reward=1.0, **info):
    return Experience(tokens=np.arange(number + 2), reward=reward, info={"number": number, **info})


def experiences(numbers):
    return [experience(number) for number in numbers]


def numbers(items, field="number"):
    return [item.info[field] for item in items]


def test_defaults_and_paths_are_trinity_s():
    storage, config = StorageConfig(), BufferConfig()
    assert (storage.wrap_in_ray, storage.capacity, storage.max_read_timeout) == (True, 10000, 1800)
    assert (storage.use_priority_queue, storage.reuse_cooldown_time) == (False, None)
    assert storage.replay_buffer_kwargs == {"priority_fn": "linear_decay", "decay": 0.1}
    assert (config.max_retry_times, config.max_retry_interval) == (3, 1)
    assert list(StorageType.__members__) == ["SQL", "QUEUE", "FILE"]
    paths = [
        "sqlite:///a",
        "duckdb:///a",
        "postgresql://a",
        "mysql://a",
        "a.json",
        "a.jsonl",
        "a.db",
        "a.txt",
    ]
    assert list(filter(is_database_url, paths)) == paths[:4]
    assert list(filter(is_json_file, paths)) == paths[4:6]
    assert experience(0).eid.uid != experience(0).eid.uid
    assert experience(3).action_mask.tolist() == [True] * 4


def test_each_strategy_gives_its_order_and_reads_delete_nothing(make, tmp_path):
    db = make(DBWrapper, name="orders", train_batch_size=2)
    assert (tmp_path / "cache" / "orders.db").exists()
    db.write([experience(n, priority=priority) for n, priority in enumerate([0, 9, 5, 5, 0, 0])])
    db.write([experience(6, reward=None)])
    assert numbers(db.read()) == [5, 4]
    assert numbers(db.read(3, ReadStrategy.DEFAULT)) == [3, 2, 1]
    assert numbers(db.read(strategy=ReadStrategy.LFU)) == [0, 5]
    assert numbers(db.read(3, ReadStrategy.LRU)) == [5, 4, 3]
    assert numbers(db.read(3, ReadStrategy.FIFO)) == [0, 1, 2]
    assert numbers(db.read(4, ReadStrategy.PRIORITY)) == [1, 3, 2, 5]
    draws = [numbers(db.read(6, ReadStrategy.RANDOM)) for _ in range(5)]
    assert all(sorted(draw) == list(range(6)) for draw in draws)
    assert len(set(map(tuple, draws))) > 1


def test_a_read_waits_for_its_batch_and_stops_after_the_last_release(make):
    db = make(DBWrapper)
    assert [db.acquire(), db.acquire(), db.release()] == [1, 2, 1]
    db.write(experiences(range(3)))
    with pytest.raises(rollstore.RecordError):
        db.write([experience(8), experience(9, bad=object())])
    with ThreadPoolExecutor() as threads:
        reading = threads.submit(db.read)
        time.sleep(0.3)
        assert not reading.done()
        db.write(experiences([3]))
        assert numbers(reading.result(PATIENCE)) == [3, 2, 1, 0]
        reading = threads.submit(db.read, 5)
        assert db.release() == 0
        assert isinstance(reading.exception(PATIENCE), StopIteration)
    with pytest.raises(StopIteration):
        db.read(1)
    with pytest.raises(rollstore.EndedError):
        db.write(experiences([4]))


@pytest.mark.parametrize("kind", ["sqlite", "duckdb", "postgresql", "mysql"])
def test_databases_round_trip_and_keep_uses_for_the_next_run(make, new_storage, kind):
    where = {"path": new_storage(kind)["path"], "name": uuid.uuid4().hex[:8], "max_read_timeout": 0.1}
    written = Experience(
        eid=EID(batch=1, task="t", run=2, step=3),
        tokens=np.array([1, 2, 3], np.int32),
        prompt_length=2,
        reward=-0.5,
        logprobs=np.array([np.nan], np.float16),
        info={"nested": {"list": [1, "two"]}},
        metrics={"accuracy": 0.5},
        prompt_text="你好\0",
        messages=[{"role": "user", "content": "hi"}],
    )
    db = make(DBWrapper, **where)
    db.acquire()
    db.write([written, experience(1)])
    assert numbers(db.read(1)) == [1]
    with pytest.raises(TimeoutError, match="2 of 3"):
        db.read(3)
    db.release()
    db.close()
    (read,) = reopened(where)
    np.testing.assert_equal(vars(read), vars(written))
    assert (read.tokens.dtype, read.logprobs.dtype) == (np.int32, np.float16)


def reopened(where):
    db = DBWrapper(StorageConfig(**where), BufferConfig())
    try:
        return db.read(1)
    finally:
        db.close()


def test_a_file_gets_one_line_for_each_item_and_reads_back(make, tmp_path):
    with pytest.raises(ValueError, match=r"\.json or \.jsonl"):
        make(FileWrapper, path=str(tmp_path / "out.txt"))
    path = tmp_path / "out.json"
    path.write_text('{"earlier": 1}\n{"torn": ')
    task = types.SimpleNamespace(to_dict={"task": "sum"}.copy)
    file = make(FileWrapper, path=str(path))
    assert file.acquire() == 1
    file.write([{"prompt": "2 + 2"}, task, "text", experience(1, reward=None)])
    assert file.release() == 0
    lines = path.read_text().splitlines()
    assert [json.loads(line) for line in lines[2:4]] == [{"prompt": "2 + 2"}, {"task": "sum"}]
    assert (len(lines), json.loads(lines[5])["tokens"]) == (6, [0, 1, 2])
    *others, last = file.read()
    assert others == [{"earlier": 1}, {"prompt": "2 + 2"}, {"task": "sum"}, "text"]
    assert (last.tokens.tolist(), last.reward) == ([0, 1, 2], None)


def test_a_queue_counts_groups_blocks_when_full_and_mirrors(make, tmp_path):
    queue = make(QueueWrapper, name="fifo", capacity=2)
    assert queue.acquire() == 1
    queue.put_batch(experiences([0, 1, 2]))
    queue.put_batch(experiences([3, 4]))
    assert queue.length() == 2
    with ThreadPoolExecutor() as threads:
        putting = threads.submit(queue.put_batch, experiences([5]))
        time.sleep(0.3)
        assert not putting.done()
        assert numbers(queue.get_batch(4, timeout=PATIENCE)) == [0, 1, 2, 3]
        putting.result(PATIENCE)
        assert numbers(queue.get_batch(4, timeout=0.1)) == [4, 5]
        assert queue.get_batch(4, timeout=0) == []

        getting = threads.submit(queue.get_batch, 5, PATIENCE)  # more than the queue has room for
        for number in range(6, 12):
            queue.put_batch(experiences([number]))
        assert numbers(getting.result(PATIENCE)) == [6, 7, 8, 9, 10]
    assert queue.release() == 0
    with pytest.raises(rollstore.EndedError):
        queue.put_batch(experiences([12]))
    assert numbers(queue.get_batch(4, timeout=PATIENCE)) == [11]
    with pytest.raises(StopAsyncIteration):
        queue.get_batch(4, timeout=PATIENCE)
    lines = (tmp_path / "cache" / "fifo.jsonl").read_text().splitlines()
    assert [json.loads(line)["info"]["number"] for line in lines] == list(range(12))


def test_a_priority_queue_keeps_the_newest_versions_and_mirrors_to_sql(make, tmp_path):
    where = {"path": f"sqlite:///{tmp_path}/mirror.db", "name": "mirrored"}
    decay = {"priority_fn": "linear_decay", "decay": 0.6}
    queue = make(QueueWrapper, use_priority_queue=True, capacity=100, replay_buffer_kwargs=decay, **where)
    for version in [*range(12), 2]:  # the last is itself the lowest
        queue.put_batch([experience(version, model_version=version, use_count=0)])
    assert queue.length() == 8
    batch = queue.get_batch(8, timeout=0)
    assert numbers(batch, "model_version") == [11, 10, 9, 8, 7, 6, 5, 4]
    assert numbers(batch, "use_count") == [1] * 8
    assert queue.length() == 0
    assert numbers(reopened(where)) == [2]


def test_a_group_comes_back_after_its_cooldown_with_a_lower_priority(make):
    decay = {"priority_fn": "linear_decay", "decay": 0.6}
    queue = make(QueueWrapper, use_priority_queue=True, reuse_cooldown_time=0.4, replay_buffer_kwargs=decay)
    for version in range(1, 5):
        queue.put_batch([experience(version, model_version=version, use_count=0)] * 2)
    # The priorities of versions 4, 3 and 2: 4, 3, 2, then 3.4, 2.4, 2, then 2.8, 1.8, 2.
    for versions, uses in [([4, 3], [1, 1]), ([4, 3], [2, 2]), ([4, 2], [3, 1])]:
        started = time.monotonic()
        batch = queue.get_batch(4, timeout=0)
        assert numbers(batch, "model_version") == np.repeat(versions, 2).tolist()
        assert numbers(batch, "use_count") == np.repeat(uses, 2).tolist()
        assert queue.length() == 2 or time.monotonic() - started >= 0.4
        time.sleep(0.45)
        assert queue.length() == 4
    assert queue.release() == 0
    assert len(queue.get_batch(8, timeout=PATIENCE)) == 8
    with pytest.raises(StopAsyncIteration):
        queue.get_batch(8, timeout=PATIENCE)


def test_actors_have_trinity_s_names_and_refuse_another_path(cluster, tmp_path):
    import ray

    config = BufferConfig(train_batch_size=1)
    for kind, prefix, path, namespace in [
        (DBWrapper, "sql", f"sqlite:///{tmp_path}/{{}}.db", None),
        (FileWrapper, "json", f"{tmp_path}/{{}}.jsonl", "elsewhere"),
        (QueueWrapper, "queue", f"{tmp_path}/{{}}.json", None),
    ]:
        first, second = (
            StorageConfig(name="named", path=path.format(file), ray_namespace=namespace)
            for file in ("one", "two")
        )
        actor = kind.get_wrapper(first, config)
        handles = [actor, kind.get_wrapper(first, config), ray.get_actor(f"{prefix}-named", namespace)]
        assert [ray.get(handle.acquire.remote()) for handle in handles] == [1, 2, 3]
        with pytest.raises(rollstore.ConfigError, match=r"one\.\w+'.*two\.\w+'"):
            kind.get_wrapper(second, config)

    waiting = actor.get_batch.remote(2, timeout=PATIENCE)
    ray.get(actor.put_batch.remote(experiences([0])))
    ray.cancel(waiting)
    with pytest.raises(ray.exceptions.TaskCancelledError):
        ray.get(waiting)
    ray.get(actor.put_batch.remote(experiences([1])))
    assert numbers(ray.get(actor.get_batch.remote(2, timeout=0))) == [0, 1]


def test_trinity_s_own_objects_are_taken_by_their_attributes(tmp_path):
    kinds = enum.Enum("StorageType", {"SQL": "sql"})
    strategies = enum.Enum("ReadStrategy", {"FIFO": "fifo"})
    storage = types.SimpleNamespace(
        name="theirs",
        storage_type=kinds.SQL,
        path=None,
        wrap_in_ray=False,
        algorithm_type="sft",
        split="train",
    )
    db = DBWrapper.get_wrapper(storage, types.SimpleNamespace(cache_dir=tmp_path, train_batch_size=2))
    eid = types.SimpleNamespace(batch=1, task=2, run=3, step=4, suffix="abc")
    db.write(
        [types.SimpleNamespace(eid=eid, tokens=np.arange(n), tools=[n], chosen_text=None) for n in (2, 3)]
    )
    first, second = db.read(strategy=strategies.FIFO)
    db.close()
    assert (first.eid.uid, first.eid.tid, first.tools, first.chosen_text) == ("1/2/3/4/abc", "1/2", [2], None)
    assert second.tokens.tolist() == [0, 1, 2]


@pytest.mark.torch
def test_tensors_come_back_as_tensors_and_as_arrays_without_torch_or_ray(make, tmp_path):
    torch = pytest.importorskip("torch")
    path = f"sqlite:///{tmp_path}/mirror.db"
    written = Experience(
        tokens=[1, 2, 3],
        reward=1.0,
        logprobs=torch.tensor([-0.5, -1], dtype=torch.bfloat16),
        returns=np.ones(2),
        info={"deep": [{"value": torch.tensor(2.5)}]},
    )
    queue = make(QueueWrapper, name="tensors", path=path)
    queue.put_batch([written])
    (read,) = queue.get_batch(1, timeout=0)
    for name in ("tokens", "logprobs", "action_mask"):
        torch.testing.assert_close(getattr(read, name), getattr(written, name), rtol=0, atol=0)
    torch.testing.assert_close(read.info, written.info, rtol=0, atol=0)
    assert (read.tokens.dtype, type(read.returns)) == (torch.int32, np.ndarray)
    program = """
import sys
sys.modules.update(torch=None, ray=None)
from rollstore_contrib.trinity import *
(read,) = DBWrapper(StorageConfig(name="tensors", path=sys.argv[1]), BufferConfig()).read(1)
print(read.tokens, read.logprobs.dtype)
"""
    assert subprocess.check_output([sys.executable, "-c", program, path], text=True) == "[1 2 3] bfloat16\n"


def test_bad_writes_are_refused_whole(make, tmp_path):
    file, queue = make(FileWrapper), make(QueueWrapper, path=f"sqlite:///{tmp_path}/mirror.db")
    with pytest.raises(rollstore.RecordError, match="list of items"):
        file.write({"question": "q"})
    with pytest.raises(rollstore.RecordError, match="priority"):
        queue.put_batch([Experience(tokens=np.arange(3), reward=1.0, info={"priority": np.nan})])
    assert (file.read(), queue.length()) == ([], 0)


@pytest.mark.torch
def test_imported_experiences_come_back_as_tensors_and_a_tensor_is_a_priority(make, tmp_path):
    torch, path = pytest.importorskip("torch"), f"sqlite:///{tmp_path}/new.db"
    old = [{"eid": {"run": 1}, "tokens": np.arange(3), "reward": 1.0}]
    import_data(old, {"path": path, "name": "old", "required_fields": ["reward"]})
    db = make(DBWrapper, name="old", path=path)
    assert isinstance(db.read(1)[0].tokens, torch.Tensor)
    db.write([Experience(tokens=[1], reward=p, info={"priority": torch.tensor(p)}) for p in (9.0, 5.0)])
    assert db.read(1, ReadStrategy.PRIORITY)[0].reward == 9
