import pickle

import numpy as np
import pytest
import yaml

from tests.support import manual

pytestmark = [pytest.mark.torch, pytest.mark.xdist_group("ray")]


@pytest.fixture
def replay_class(torch):
    return pytest.importorskip("rollstore_contrib.trainers.rllib").RollstoreEpisodeReplayBuffer


@pytest.fixture
def chunk(replay_class):
    from ray.rllib.env.single_agent_episode import SingleAgentEpisode

    def steps(name, first, last, **flags):
        """The observation counts up from `first`, and is also the reward for reaching it."""
        return SingleAgentEpisode(
            name,
            observations=[{"at": np.array([t], np.float32)} for t in range(first, last + 1)],
            actions=list(range(first, last)),
            rewards=list(range(first + 1, last + 1)),
            len_lookback_buffer=0,
            **flags,
        ).to_numpy()

    return steps


def test_n_step_returns_cross_chunks_but_not_episodes(replay_class, chunk, storage):
    replay = replay_class(100, buffer=storage)
    replay.add([chunk("a", 0, 2), chunk("b", 10, 11)])
    replay.add([chunk("b", 11, 13, truncated=True), chunk("a", 2, 4, terminated=True), chunk("c", 20, 22)])
    sampled = {
        int(e.observations[0]["at"][0]): (
            e.actions[0],
            e.rewards[0],
            e.observations[1]["at"][0],
            0 if e.is_terminated else 0.5 ** e.get_extra_model_outputs("n_step", 0),
        )
        for e in replay.sample(500, n_step=3, gamma=0.5)
    }
    assert sampled == {
        0: (0, 1 + 2 / 2 + 3 / 4, 3, 1 / 8),
        1: (1, 2 + 3 / 2 + 4 / 4, 4, 0),
        2: (2, 3 + 4 / 2, 4, 0),
        3: (3, 4, 4, 0),
        10: (10, 11 + 12 / 2 + 13 / 4, 13, 1 / 8),
        11: (11, 12 + 13 / 2, 13, 1 / 4),
        12: (12, 13, 13, 1 / 2),
    }
    assert (len(replay), replay.get_num_episodes()) == (9, 3)


@pytest.mark.parametrize(("alpha", "share", "weight"), [(1, 0.9, 1 / 9), (0, 0.5, 1)])
def test_td_errors_set_shares_and_weights(replay_class, chunk, alpha, share, weight):
    np.random.seed(0)
    replay = replay_class(alpha=alpha, beta=1)
    replay.add(chunk("a", 0, 2))
    replay.update_priorities([9 if episode.actions[0] else -1 for episode in replay.sample(100)])
    weights = [e.get_extra_model_outputs("weights", 0) for e in replay.sample(2000) if e.actions[0]]
    assert len(weights) / 2000 == pytest.approx(share, abs=0.04)
    assert weights == pytest.approx([weight] * len(weights), rel=1e-4)


def test_the_state_holds_records_and_priorities(replay_class, chunk, storage):
    replay, restored = replay_class(buffer=storage), replay_class()
    replay.add(chunk("a", 0, 3))
    replay.update_priorities([episode.actions[0] + 5 for episode in replay.sample(200)])
    restored.set_state(pickle.loads(pickle.dumps(replay.get_state())))
    (batch,) = restored.buffer.scan(10)
    assert (batch["action"].tolist(), batch.priorities.tolist()) == ([0, 1, 2], [5, 6, 7])


CONFIG = """
env: CartPole-v1
n_step: 2
rollout_fragment_length: 20
min_sample_timesteps_per_iteration: 300
num_steps_sampled_before_learning_starts: 100
"""


@pytest.mark.usefixtures("replay_class", "cluster")
def test_dqn_from_yaml_sets_priorities_and_finds_its_records_after_a_restore(tmp_path, open_sqlite):
    from ray.rllib.algorithms.dqn import DQN, DQNConfig

    small = {"replay.db": tmp_path / "buffer.db", "50000": 400}
    replay = manual.block("rllib.md", "yaml", "replay_buffer_config", replace=small)
    algorithm = DQNConfig().update_from_dict(yaml.safe_load(CONFIG + replay)).build_algo()
    algorithm.train()
    checkpoint = algorithm.save_to_path(tmp_path / "checkpoint")
    algorithm.stop()
    (batch,) = open_sqlite().scan(1000)
    assert len(set(batch.priorities.tolist())) > 20
    restored = DQN.from_checkpoint(checkpoint)
    assert len(restored.local_replay_buffer) == len(batch) == 300
    restored.train()
    restored.stop()
    assert len(open_sqlite()) == 400
