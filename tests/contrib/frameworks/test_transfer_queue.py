"""TransferQueue's own client and verl's replay buffer on the backend, on real Ray."""

import asyncio
import fractions
import os
import signal
import subprocess
import sys
import time

import pytest
import ray
import torch
import transfer_queue as tq
from hydra import compose, initialize_config_module
from omegaconf import OmegaConf
from tensordict import NonTensorData, NonTensorStack, TensorDict

import rollstore
import rollstore_contrib.frameworks.transfer_queue  # noqa: F401
from tests.contrib.frameworks.same import assert_same, of_every_kind
from tests.support import manual
from tests.support.transfer_queue_ports import probe_on_loopback

probe_on_loopback()


def config(**settings):
    return OmegaConf.create({"backend": {"storage_backend": "Rollstore", "Rollstore": settings}})


def close():
    tq.close()
    while any(actor["name"] == "TransferQueueController" for actor in ray.util.list_named_actors(True)):
        time.sleep(0.05)


def stored():
    return rollstore.open(
        name="transfer_queue", wrap_in_ray=True, ray_namespace="transfer_queue", create=False
    )


def rollouts(*numbers):
    tokens = torch.nested.as_nested_tensor([torch.arange(n, 2 * n + 1) for n in numbers], layout=torch.jagged)
    return TensorDict({"tokens": tokens, "text": NonTensorStack(*map(str, numbers))}, [len(numbers)])


def put(*numbers):
    tq.kv_batch_put([f"k{n}" for n in numbers], "train", rollouts(*numbers), [{"n": n} for n in numbers])


def assert_holds(*numbers):
    assert tq.kv_list("train")["train"] == {f"k{n}": {"n": n} for n in numbers}
    found = tq.kv_batch_get([f"k{n}" for n in numbers], "train", ["tokens", "text"])
    assert [row.tolist() for row in found["tokens"].unbind()] == [[*range(n, 2 * n + 1)] for n in numbers]
    assert list(found["text"]) == [str(n) for n in numbers]


@pytest.fixture(scope="class")
def file(cluster, tmp_path_factory):
    """Starts TransferQueue from verl's own config, with the overrides that the manual gives."""
    folder = tmp_path_factory.mktemp("queue")
    command = manual.block("frameworks.md", "sh", "verl.trainer.main_ppo", replace={"/data/run": folder})
    overrides = [word for word in command.split() if "=" in word]
    with initialize_config_module("verl.trainer.config", version_base=None):
        tq.init(compose("ppo_trainer", overrides).transfer_queue)
    yield folder / "rollouts.db"
    close()


class TestOneRun:
    @pytest.fixture(autouse=True)
    def emptied(self, file):
        yield
        tq.get_client().clear_partition("train")
        with stored() as buffer:
            assert len(buffer) == 0

    def test_values_come_back_with_their_types(self):
        values = of_every_kind()
        keys, count = [f"k{n}" for n in range(len(values))], len(values)
        tensors = {
            "logprobs": torch.rand(count, 3).bfloat16(),
            "position_ids": torch.arange(count * 6).reshape(count, 3, 2),
            "truncated": torch.arange(count) > 1,
            "a.b": torch.rand(count),
            "_tq_index": torch.arange(count) + 100,
        }
        extra = NonTensorStack(*(NonTensorData(value) for value in values))
        for _ in range(2):  # written, then overwritten
            tq.kv_batch_put(keys, "train", TensorDict(tensors | {"extra": extra}, [count]))
            found = tq.kv_batch_get(keys[::-1], "train")
            assert_same(found.get("extra").tolist(), values[::-1])
            for name, column in tensors.items():
                assert found[name].is_nested == (column.ndim > 1)  # as with TransferQueue's default storage
                assert_same(torch.stack(found[name].unbind()), column.flip(0))

    def test_a_task_gets_samples_once_they_have_its_fields(self):
        client = tq.get_client()
        client.put(rollouts(1, 2, 3), partition_id="train")
        meta = client.get_meta(["tokens"], 3, "train", task_name="reward")
        sums = torch.stack([row.sum() for row in client.get_data(meta)["tokens"].unbind()])
        client.put(TensorDict({"reward": sums}, [3]), meta)
        found = client.get_data(client.get_meta(["text", "reward"], 3, "train", task_name="train"))
        assert dict(zip(found["text"], found["reward"].tolist(), strict=True)) == {"1": 3, "2": 9, "3": 18}

    def test_a_data_parser_runs_before_the_values_are_stored(self):
        def load(columns):
            return columns | {"text": [torch.full((2,), int(text)) for text in columns["text"]]}

        tq.kv_batch_put(["a", "b"], "train", rollouts(1, 2), data_parser=load)
        assert [row.tolist() for row in tq.kv_batch_get(["a", "b"], "train")["text"].unbind()] == [
            [1, 1],
            [2, 2],
        ]

    def test_overwritten_and_cleared_keys_free_their_space(self, file):
        megabyte = 2**20
        with stored() as buffer:
            for turn in range(80):
                tq.kv_put("big", "train", {"pixels": torch.full((megabyte,), turn, dtype=torch.uint8)})
            assert len(buffer) == 1 and megabyte <= buffer.stats()["bytes"] < megabyte + 100
            assert tq.kv_batch_get("big", "train")["pixels"][0].unique().tolist() == [79]
            assert file.stat().st_size < 24 * megabyte  # chunks are dropped 16 MiB at a time
            put(1)
            tq.kv_put("only-a-tag", "train", tag={"status": "pending"})
            tq.kv_clear(["big", "k1", "only-a-tag"], "train")  # they have no field in common
            assert (len(buffer), buffer.stats()["bytes"]) == (0, 0)

    def test_a_value_that_needs_pickle_is_refused_and_nothing_is_stored(self):
        put(1)
        fields = TensorDict({"text": NonTensorStack("new", {"share": fractions.Fraction(1, 3)})}, [2])
        with pytest.raises(rollstore.RecordError, match=r"'text.share' holds a Fraction.*allow_pickle"):
            tq.kv_batch_put(["k1", "k2"], "train", fields)
        tq.kv_clear("k2", "train")
        assert_holds(1)

    def test_fields_that_two_clients_put_at_once_are_all_kept(self):
        async def both():
            fields = [{"a": torch.tensor(1)}, {"b": torch.tensor(2)}]
            await asyncio.gather(*(tq.async_kv_put("key", "train", each) for each in fields))

        asyncio.run(both())
        tq.kv_put("key", "train", {"a": torch.tensor(3)})
        assert {name: column.item() for name, column in tq.kv_batch_get("key", "train").items()} == {
            "a": 3,
            "b": 2,
        }

    def test_what_a_killed_worker_had_put_stays(self):
        @ray.remote(num_cpus=0)
        class Worker:
            def put(self, fields):
                import transfer_queue  # and nothing of Rollstore's

                transfer_queue.init()
                transfer_queue.kv_batch_put(["k1", "k2"], "train", fields, [{"n": 1}, {"n": 2}])
                return os.getpid()

        worker = Worker.remote()
        os.kill(ray.get(worker.put.remote(rollouts(1, 2))), signal.SIGKILL)
        assert_holds(1, 2)

    def test_everything_survives_the_kill_of_the_storage_actor(self):
        put(1, 2)
        ray.kill(ray.get_actor("rollstore:transfer_queue", "transfer_queue"), no_restart=False)
        put(3)
        assert_holds(1, 2, 3)

    def test_verl_s_replay_buffer_filters_groups_and_gives_a_batch(self):
        from verl.trainer.ppo.v1.replay_buffer import ReplayBuffer
        from verl.utils.tensordict_utils import list_of_dict_to_tensordict

        for uid, scores in {"equal": [1.0, 1.0], "varied": [0.0, 1.0]}.items():
            rows = [
                {"responses": torch.arange(2 + n), "extra_fields": {"reward_extra_info": {"acc": score}}}
                for n, score in enumerate(scores)
            ]
            tags = [{"status": "success", "global_steps": 1}] * 2
            tq.kv_batch_put([f"{uid}_0_0", f"{uid}_1_0"], "train", list_of_dict_to_tensordict(rows), tags)
            tq.kv_put(uid, "train", tag={"is_prompt": True, "status": "finished", "global_steps": 1})
        replay = ReplayBuffer(
            "sync", OmegaConf.create(), None, "drop", OmegaConf.create(), 0.05,
            refill_fn=lambda count: count, filter_groups_metric="acc", train_batch_size=1, gen_batch_size=1,
        )  # fmt: skip
        meta, _ = replay.sample(1, "train", 1)
        assert sorted(meta.keys) == ["varied_0_0", "varied_1_0"]
        responses = tq.kv_batch_get(sorted(meta.keys), "train", "responses")["responses"]
        assert [row.tolist() for row in responses.unbind()] == [[0, 1], [0, 1, 2]]
        with stored() as buffer:
            assert len(buffer) == 2


KILLED_JOB = """
import os, signal, sys
import verl  # whose entry point is all that registers the backend
import ray, torch, transfer_queue as tq
from omegaconf import OmegaConf
from tests.support.transfer_queue_ports import probe_on_loopback

probe_on_loopback()
ray.init(address=os.environ["RAY_ADDRESS"])
folder = sys.argv[1]
backend = {"storage_backend": "Rollstore", "Rollstore": {"path": f"{folder}/q.db"}}
tq.init(OmegaConf.create({"backend": backend}))
for key in "ab":
    tq.kv_put(key, "train", {"value": f"{key} at the checkpoint"}, {"step": 1})
tq.save_checkpoint(f"{folder}/whole")
tq.save_checkpoint(f"{folder}/keys-only", include_storage=False)
tq.kv_put("a", "train", {"value": "overwritten"})
tq.kv_clear("b", "train")
tq.kv_put("c", "train", {"value": "has the index of b"})
os.kill(os.getpid(), signal.SIGKILL)
"""


def test_after_the_kill_of_the_job_and_its_controller_the_checkpoint_comes_back(cluster, tmp_path):
    job = subprocess.run([sys.executable, "-c", KILLED_JOB, tmp_path], capture_output=True, text=True)
    assert job.returncode == -signal.SIGKILL, job.stderr
    close()
    tq.init(config(path=f"{tmp_path}/q.db", allow_pickle=True))
    try:
        with stored() as buffer:
            assert len(buffer) == 0
        tq.load_checkpoint(tmp_path / "keys-only")
        with pytest.raises(rollstore.RecordError, match="include_storage=False"):
            tq.kv_batch_get(["a", "b"], "train")
        for _ in range(2):
            tq.load_checkpoint(tmp_path / "whole")
            assert tq.kv_list() == {"train": {"a": {"step": 1}, "b": {"step": 1}}}
            values = tq.kv_batch_get(["a", "b"], "train")["value"]
            assert list(values) == ["a at the checkpoint", "b at the checkpoint"]
            tq.kv_put("a", "train", {"value": fractions.Fraction(1, 3)})
            assert list(tq.kv_batch_get("a", "train")["value"]) == [fractions.Fraction(1, 3)]
    finally:
        close()
    with pytest.raises(rollstore.ConfigError):
        stored()


def test_the_manual_s_example_without_verl_saves_what_it_put(cluster, tmp_path):
    try:
        manual.run("frameworks.md", "py", "tq.init", folder=tmp_path, replace={"/data/run": tmp_path})
        tq.kv_clear("prompt-7", "train")
        tq.load_checkpoint(tmp_path / "checkpoint")
        assert list(tq.kv_batch_get("prompt-7", "train")["answer"]) == ["42"]
    finally:
        close()


def test_in_memory_the_kill_of_the_storage_actor_is_an_error(cluster):
    tq.init(OmegaConf.create({"backend": {"storage_backend": "Rollstore"}}))
    try:
        put(1)
        assert_holds(1)
        ray.kill(ray.get_actor("rollstore:transfer_queue", "transfer_queue"), no_restart=False)
        with pytest.raises(rollstore.BackendError, match="lost"):
            while True:  # Ray kills it a moment later
                assert_holds(1)
    finally:
        close()


def test_another_program_s_buffer_is_refused_and_left_whole(cluster, tmp_path):
    with rollstore.open(tmp_path / "mine.db", name="mine") as mine:
        mine.write({"n": 1})
        try:
            with pytest.raises(rollstore.ConfigError, match="indexed"):
                tq.init(config(path=f"{tmp_path}/mine.db", name="mine", wrap_in_ray=False))
        finally:
            close()
        assert len(mine) == 1
