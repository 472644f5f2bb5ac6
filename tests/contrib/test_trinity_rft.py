"""Real Trinity-RFT 0.2.1 on real Ray, through its own readers, writers and sample strategies.

`make test-trinity` installs it.
"""

import asyncio
import copy
import uuid
from pathlib import Path

import numpy as np
import pytest

import rollstore
import rollstore_contrib.trinity as ours
from tests.support import manual
from tests.support.ray_cluster import ray_cluster

trinity = pytest.importorskip("trinity")

import ray  # noqa: E402
import torch  # noqa: E402
from trinity.algorithm import SAMPLE_STRATEGY  # noqa: E402
from trinity.buffer import get_buffer_reader, get_buffer_writer  # noqa: E402
from trinity.common.config import BufferConfig, StorageConfig, TrainerInput  # noqa: E402
from trinity.common.constants import StorageType  # noqa: E402
from trinity.common.experience import EID, Experience, Experiences, ExperienceType  # noqa: E402

PAD = 99
PLUGIN = manual.block("trinity.md", "py", "install()")


@pytest.fixture(scope="module")
def cluster():
    assert trinity.__version__ == "0.2.1"
    ours.install()
    with ray_cluster() as started:
        yield started


def configured(folder, kind, batch_size=2, **settings):
    storage = StorageConfig(
        **{"name": uuid.uuid4().hex[:8], "storage_type": kind, "algorithm_type": "ppo"} | settings
    )
    storage.max_read_timeout = 60
    return storage, BufferConfig(
        train_batch_size=batch_size,
        pad_token_id=PAD,
        cache_dir=str(folder),
        trainer_input=TrainerInput(experience_buffer=storage),
    )


def rollouts():
    return [
        Experience(
            eid=EID(batch=1, task=2, run=run),
            tokens=torch.tensor(tokens, dtype=torch.int32),
            prompt_length=prompt_length,
            logprobs=torch.tensor(logprobs),
            reward=float(run),
            info={"model_version": 3, "steps": [{"value": torch.tensor(0.5)}]},
            response_text=f"answer {run}",
        )
        for run, tokens, prompt_length, logprobs in [
            (0, [1, 2, 3], 2, [-0.5]),
            (1, [4, 5, 6, 7], 1, [-1.0, -2.0, -3.0]),
        ]
    ]


def assert_is_the_batch_of_rollouts(batch):
    order = batch.rewards.argsort()
    assert batch.rewards[order].tolist() == [0, 1]
    assert batch.tokens[order].tolist() == [[1, 2, 3, PAD, PAD], [PAD, 4, 5, 6, 7]]
    assert batch.logprobs[order].tolist() == [[-0.5, 0, 0], [-1, -2, -3]]
    assert batch.action_masks[order].tolist() == [[True, False, False], [True] * 3]
    assert [batch.eids[index].rid for index in order] == ["1/2/0", "1/2/1"]


@pytest.mark.parametrize("kind", [StorageType.QUEUE, StorageType.SQL])
def test_the_default_strategy_gathers_a_batch_and_stops_at_the_end(cluster, tmp_path, kind):
    storage, config = configured(tmp_path, kind)
    writer, strategy = get_buffer_writer(storage, config), SAMPLE_STRATEGY.get("default")(config)

    async def run():
        assert await writer.acquire() == 1
        await writer.write_async(rollouts())
        batch, _, samples = await strategy.sample(1)
        assert_is_the_batch_of_rollouts(batch)
        assert [sample["response"] for sample in samples] == ["answer 0", "answer 1"]
        assert await writer.release() == 0

    asyncio.run(run())
    with pytest.raises(StopIteration):
        strategy.exp_buffer.read()
    stored = f"{storage.name}.db" if kind is StorageType.SQL else f"{storage.name}.jsonl"
    name = storage.name if kind is StorageType.SQL else None
    with rollstore.open(tmp_path / stored, name=name, create=False) as buffer:
        assert next(iter(buffer.scan(9)))["tokens"][1].dtype == np.int32


def test_the_mix_strategy_reads_a_priority_queue_and_a_database(cluster, tmp_path):
    storage, config = configured(tmp_path, StorageType.QUEUE, 4, use_priority_queue=True)
    expert, _ = configured(tmp_path, StorageType.SQL, algorithm_type="sft")
    config.trainer_input.sft_warmup_dataset = expert
    writer = get_buffer_writer(storage, config)
    strategy = SAMPLE_STRATEGY.get("mix")(config)  # its readers have half the writer's batch size
    writer.write(rollouts())
    get_buffer_writer(expert, config).write([Experience(tokens=[8, 9]), Experience(tokens=[8, 9])])
    batch, _, _ = asyncio.run(strategy.sample(1))
    assert batch.expert_mask.tolist() == [False, False, True, True]
    assert batch.tokens[2:].tolist() == [[PAD, 8, 9, PAD, PAD]] * 2


def test_trinity_s_file_reader_loads_the_folder_of_its_file_writer(cluster, tmp_path, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
    storage, config = configured(tmp_path / "out", StorageType.FILE)
    writer = get_buffer_writer(storage, config)
    writer.write(rollouts())
    folder = StorageConfig(storage_type=StorageType.FILE, path=str(tmp_path / "out"), raw=True)
    rows = get_buffer_reader(folder, None).read()
    assert [(row["tokens"], row["reward"]) for row in rows] == [([1, 2, 3], 0), ([4, 5, 6, 7], 1)]
    read = ray.get(writer.writer.read.remote())
    assert_is_the_batch_of_rollouts(Experiences.gather_experiences(read, PAD))


def test_a_plugin_installs_the_wrappers_and_runners_without_it_find_the_actor(cluster, tmp_path):
    """Trinity's explorer loads plugins and makes the buffer. Its workflow runners load none."""

    @ray.remote
    class Process:
        def write(self, plugins, storage, config, experiences):
            from trinity.utils.plugin_loader import load_plugin_from_dirs

            load_plugin_from_dirs(plugins)
            self.writer = get_buffer_writer(storage, config)
            self.writer.write(experiences)

    (tmp_path / "use_rollstore.py").write_text(PLUGIN)
    storage, config = configured(tmp_path / "cache", StorageType.QUEUE)
    explorer, runner, (first, second) = Process.remote(), Process.remote(), rollouts()
    try:
        ray.get(explorer.write.remote([str(tmp_path)], storage, config, [first]))
    finally:  # Trinity keeps a copy of each plugin that it loads
        Path(trinity.__file__).with_name("plugins").joinpath("use_rollstore.py").unlink(missing_ok=True)
    ray.get(runner.write.remote([], storage, config, [second]))
    batch, _, _ = asyncio.run(SAMPLE_STRATEGY.get("warmup")(config).sample(1))
    assert_is_the_batch_of_rollouts(batch)


def through_a_database(folder, items):
    database = ours.DBWrapper(*configured(folder, StorageType.SQL, algorithm_type="dpo"))
    try:
        database.write(items)
        return database.read(len(items), ours.ReadStrategy.FIFO)
    finally:
        database.close()


@pytest.mark.parametrize(
    "fields",
    [
        {"prompt_length": 2, "advantages": torch.ones(1), "returns": torch.ones(1, dtype=torch.bfloat16)},
        {"action_mask": [True, False], "messages": [{"role": "user", "content": "hi"}]},
        {"chosen": [4], "rejected": [5, 6], "chosen_text": "yes", "rejected_text": "no"},
    ],
    ids=["single_turn", "multi_turn", "dpo"],
)
def test_each_type_of_experience_comes_back_as_it_was_written(tmp_path, fields):
    written = Experience(tokens=[1, 2, 3], **fields)
    (read,) = through_a_database(tmp_path, [copy.deepcopy(written)])
    assert type(read) is Experience
    assert vars(read).keys() == vars(written).keys()
    for name, value in vars(written).items():
        if isinstance(value, torch.Tensor):
            torch.testing.assert_close(getattr(read, name), value, rtol=0, atol=0)
        else:
            assert getattr(read, name) == value
    gathered, expected = (Experiences.gather_experiences([each]) for each in (read, written))
    assert gathered.tokens.tolist() == expected.tokens.tolist()
    assert Experience.deserialize(read.serialize()).to_dict() == written.to_dict()


def test_what_was_written_without_trinity_can_be_gathered(tmp_path):
    written = [
        ours.Experience(tokens=np.array([1, 2, 3], np.int32), prompt_length=2, reward=1.0),
        {"eid": {"run": 1}, "tokens": [4, 5], "reward": 0.0},
    ]
    read = through_a_database(tmp_path, written)
    assert [each.experience_type for each in read] == [ExperienceType.SINGLE_TURN] * 2
    batch = Experiences.gather_experiences(read, PAD)
    assert batch.tokens.tolist() == [[1, 2, 3], [PAD, 4, 5]]
    assert batch.action_masks.tolist() == [[True], [True]]
