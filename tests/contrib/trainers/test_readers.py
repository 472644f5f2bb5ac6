"""Every adapter reads any Reader: a mix, a view, or a user's own class."""

import json
import pickle

import gymnasium
import numpy as np
import pytest

import rollstore
from rollstore import Batch
from rollstore_contrib.data import import_data

EXPERT_REWARD = 7  # CartPole pays 1
CARTPOLE = gymnasium.make("CartPole-v1")
needs_torch = pytest.mark.torch
on_ray = pytest.mark.xdist_group("ray")


class Doubling:
    """A user's reader, with nothing but the three methods."""

    def __init__(self, inner):
        self.inner = inner

    def sample(self, n, **read):
        return self._doubled(self.inner.sample(n, **read))

    def scan(self, batch_size, **read):
        return map(self._doubled, self.inner.scan(batch_size, **read))

    def update_priorities(self, ids, priorities):
        self.inner.update_priorities(ids, priorities)

    def _doubled(self, batch):
        return batch.with_columns(reward=batch["reward"] * 2)


def steps(rewards):
    """Episodes of two steps."""
    count = len(rewards)
    obs, ends = np.zeros((count, 4), np.float32), np.arange(count) % 2 == 1
    fields = {"obs": obs, "action": np.zeros(count, int), "next_obs": obs, "terminated": ends}
    return Batch(fields | {"reward": np.array(rewards, float)})


@pytest.fixture(params=["mix", "view", "own class"])
def case(request, open_sqlite):
    """A reader, and the rewards that it gives."""

    def filled(rewards, **settings):
        buffer = open_sqlite(name=f"from-{rewards[0]}", **settings)
        buffer.write(steps(rewards), episode=np.arange(len(rewards)) // 2)
        return buffer

    if request.param == "mix":
        return rollstore.mix([(filled([1, 2]), 0.5), (filled([3, 4]), 0.5)]), [1, 2, 3, 4]
    if request.param == "view":
        fields = ["obs", "action", "reward", "next_obs", "terminated"]
        whole = filled([1, 2, 3, 4, 5, 6], indexed=["reward"])
        return whole.view(fields=fields, where={"reward": {">": 2}}), [3, 4, 5, 6]
    return Doubling(filled([1, 2, 3, 4])), [2, 4, 6, 8]


@pytest.fixture
def sb3(torch):
    return pytest.importorskip("rollstore_contrib.trainers.sb3")


@pytest.fixture
def rllib(torch):
    return pytest.importorskip("rollstore_contrib.trainers.rllib")


def sb3_replay(sb3, **arguments):
    return sb3.RollstoreReplayBuffer(10, CARTPOLE.observation_space, CARTPOLE.action_space, **arguments)


@needs_torch
def test_pytorch_reads_it_in_workers(torch, case):
    from rollstore_contrib.trainers.torch import SampleDataset, ScanDataset

    def rewards(dataset):
        loader = torch.utils.data.DataLoader(dataset, batch_size=None, num_workers=2)
        return sorted(reward for batch in loader for reward in batch["reward"].tolist())

    reader, expected = case
    assert rewards(ScanDataset(reader, 2)) == expected
    assert set(rewards(SampleDataset(reader, 100, batches=2))) == set(expected)


@needs_torch
def test_pytorchs_data_sets_choose_fields_and_records(torch, open_sqlite):
    from rollstore_contrib.trainers.torch import QueueDataset, SampleDataset

    buffer, choice = open_sqlite(indexed=["reward"]), {"fields": ["reward"], "where": {"reward": 3}}
    buffer.write(steps([1, 2, 3, 4]))
    for dataset in (SampleDataset(buffer, 1, **choice), QueueDataset(buffer, 1, timeout=5, **choice)):
        assert next(iter(dataset)) == {"reward": torch.tensor([3.0])}


@needs_torch
def test_a_view_of_the_online_buffer_follows_it_through_a_checkpoint(sb3):
    online = rollstore.open(indexed=["reward"])
    replay = sb3_replay(sb3, buffer=online, reader=online.view(where={"reward": {">": 1}}))
    online.write(steps([1, 2]))
    restored = pickle.loads(pickle.dumps(replay))
    restored.buffer.write(steps([0, 3]))
    assert set(restored.sample(200).rewards.flatten().tolist()) == {2, 3}


@on_ray
@pytest.mark.usefixtures("cluster")
def test_ray_data_reads_it(case):
    from rollstore_contrib.trainers.ray_data import read_buffer

    reader, expected = case
    dataset = read_buffer(reader, transform=lambda batch: batch.with_columns(loss=-batch["reward"]))
    assert sorted(-row["loss"] for row in dataset.take_all()) == expected


@needs_torch
def test_both_replay_buffers_sample_it_after_a_checkpoint(sb3, rllib, case, caplog):
    reader, expected = case
    replay = pickle.loads(pickle.dumps(sb3_replay(sb3, reader=reader)))
    assert set(replay.sample(200).rewards.flatten().tolist()) == set(expected)
    assert "which its reader does not read" in caplog.text
    replay = rllib.RollstoreEpisodeReplayBuffer()
    replay.set_state(
        pickle.loads(pickle.dumps(rllib.RollstoreEpisodeReplayBuffer(reader=reader).get_state()))
    )
    assert {episode.rewards[0] for episode in replay.sample(200)} == set(expected)


def cloning(rllib, source, reader, **offline):
    from ray.rllib.algorithms.bc import BCConfig

    return (
        BCConfig()
        .environment(observation_space=CARTPOLE.observation_space, action_space=CARTPOLE.action_space)
        .offline_data(
            input_=source,
            input_read_method_kwargs={"reader": reader},
            offline_data_class=rllib.RollstoreOfflineData,
            dataset_num_iters_per_learner=1,
            map_batches_kwargs={"concurrency": 1},
            **offline,
        )
        .training(train_batch_size_per_learner=4)
    )


@on_ray
@needs_torch
@pytest.mark.usefixtures("cluster")
def test_rllibs_offline_input_reads_it(rllib, case):
    reader, expected = case
    rows = rllib.RollstoreOfflineData(cloning(rllib, "label", reader)).data.take_all()
    assert sorted(row["rewards"] for row in rows) == expected
    assert (
        rllib.RollstoreOfflineData(cloning(rllib, "label", reader, input_read_episodes=True)).data.count()
        == 2
    )


@on_ray
@needs_torch
@pytest.mark.usefixtures("cluster")
def test_rllib_clones_what_a_function_makes_of_its_input(rllib, open_sqlite, tmp_path):
    open_sqlite().write(steps([1, 2, 3, 4]))
    config = cloning(rllib, str(tmp_path / "buffer.db"), lambda buffer: rollstore.mix([(buffer, 1)] * 2))
    assert rllib.RollstoreOfflineData(config).data.count() == 8
    algorithm = config.build_algo()
    try:
        assert algorithm.train()["learners"]["default_policy"]["policy_loss"] > 0
    finally:
        algorithm.stop()


@needs_torch
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (lambda reader: {"buffer": reader}, "pass that as reader"),
        (lambda reader: {"reader": "sqlite:///expert.db"}, "must be a Reader.*got str"),
        (lambda reader: {"reader": lambda online: None}, "must be a Reader.*got NoneType"),
    ],
)
def test_arguments_in_the_wrong_place_are_refused(sb3, rllib, arguments, message):
    given = arguments(rollstore.mix([(rollstore.open(), 1)]))
    with pytest.raises(rollstore.ConfigError, match=message):
        sb3_replay(sb3, **given)
    with pytest.raises(rollstore.ConfigError, match=message):
        rllib.RollstoreEpisodeReplayBuffer(**given)


@pytest.fixture
def import_expert(tmp_path):
    """Plain numbers from a file: other dtypes and shapes than the trainers' own, and only one end flag."""

    def imported(buffer):
        rows = [
            {
                "obs": [t / 100] * 4,
                "action": [t % 2],
                "reward": EXPERT_REWARD,
                "next_obs": [(t + 1) / 100] * 4,
                "terminated": t % 50 == 49,
            }
            for t in range(150)
        ]
        (path := tmp_path / "expert.jsonl").write_text("\n".join(map(json.dumps, rows)))
        import_data(path, buffer)
        return buffer

    return imported


def watch_samples(monkeypatch, replay_class, rewards_of):
    """A list that grows by (expert steps, all steps) for each batch that is trained on."""
    counts, sample = [], replay_class.sample

    def watched(*arguments, **keywords):
        rewards = np.ravel(rewards_of(batch := sample(*arguments, **keywords)))
        counts.append((int((rewards >= EXPERT_REWARD).sum()), len(rewards)))
        return batch

    monkeypatch.setattr(replay_class, "sample", watched)
    return counts


@needs_torch
@pytest.mark.parametrize("n_steps", [1, 3])
def test_sb3s_dqn_trains_on_an_exact_share_across_a_save(sb3, import_expert, monkeypatch, tmp_path, n_steps):
    from stable_baselines3 import DQN

    expert, online = import_expert(rollstore.open()), rollstore.open()
    counts = watch_samples(monkeypatch, sb3.RollstoreReplayBuffer, lambda batch: batch.rewards.numpy())
    mixed = rollstore.mix([(expert, 0.25), (online, 0.75)])
    model = DQN(
        "MlpPolicy",
        "CartPole-v1",
        buffer_size=100,
        learning_starts=20,
        batch_size=32,
        seed=0,
        replay_buffer_class=sb3.RollstoreReplayBuffer,
        replay_buffer_kwargs={"buffer": online, "reader": mixed, "n_steps": n_steps},
    )
    before = model.policy.parameters_to_vector()
    model.learn(300)
    assert counts == [(8, 32)] * 70  # every fourth step after the first 20
    assert (model.policy.parameters_to_vector() != before).any()
    assert (len(expert), next(online.scan(1000)).ids.tolist()) == (150, list(range(200, 300)))

    model.save_replay_buffer(tmp_path / "replay")
    model.load_replay_buffer(tmp_path / "replay")
    model.learn(120)
    assert counts == [(8, 32)] * 95
    (newest,) = model.replay_buffer.buffer.scan(1000)
    sampled = model.replay_buffer.sample(400)
    drawn = sampled.observations[sampled.rewards[:, 0] < EXPERT_REWARD].tolist()
    assert newest.ids.tolist() == list(range(320, 420))
    assert set(map(tuple, drawn)) <= set(map(tuple, newest["obs"].tolist()))


@on_ray
@needs_torch
@pytest.mark.usefixtures("cluster")
@pytest.mark.parametrize(("form", "n_step"), [("function", 1), ("reader", 3)])
def test_rllibs_dqn_trains_on_an_exact_share_across_a_restore(
    rllib, import_expert, open_sqlite, monkeypatch, tmp_path, form, n_step
):
    from ray.rllib.algorithms.dqn import DQN, DQNConfig

    expert, replay_class = import_expert(open_sqlite()), rllib.RollstoreEpisodeReplayBuffer
    counts = watch_samples(monkeypatch, replay_class, lambda episodes: [e.rewards[0] for e in episodes])

    def mixed(online):
        return rollstore.mix([(expert, 0.25), (online, 0.75)])

    replay = {"type": replay_class, "capacity": 100, "reader": mixed}
    if form == "reader":
        replay |= {"buffer": (online := open_sqlite(name="online")), "reader": mixed(online)}
    algorithm = (
        DQNConfig()
        .environment("CartPole-v1")
        .env_runners(rollout_fragment_length=20)
        .training(
            n_step=n_step,
            train_batch_size_per_learner=32,
            num_steps_sampled_before_learning_starts=40,
            replay_buffer_config=replay,
        )
        .reporting(min_sample_timesteps_per_iteration=200, min_time_s_per_iteration=0)
        .build_algo()
    )
    try:
        assert np.isfinite(algorithm.train()["learners"]["default_policy"]["qf_loss"])
        assert next(algorithm.local_replay_buffer.buffer.scan(1000)).ids.tolist() == list(range(100, 200))
        checkpoint = algorithm.save_to_path(tmp_path / "checkpoint")
    finally:
        algorithm.stop()
    trained = len(counts)
    restored = DQN.from_checkpoint(checkpoint)
    try:
        restored.train()
    finally:
        restored.stop()
    assert len(counts) > trained > 5 and set(counts) == {(8, 32)}
    for buffer, size in ((expert, 150), (restored.local_replay_buffer.buffer, 100)):
        (batch,) = buffer.scan(1000)
        assert len(batch) == size and len(set(batch.priorities.tolist())) > 10
