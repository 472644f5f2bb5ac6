"""RLlib's DQN with recurrent models and with several agents."""

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import rollstore
from tests.contrib.trainers.counting import plain

pytestmark = [pytest.mark.torch, pytest.mark.xdist_group("ray")]


@pytest.fixture
def replay_class(torch):
    return pytest.importorskip("rollstore_contrib.trainers.rllib").RollstoreEpisodeReplayBuffer


def chunks_with_states(length, start):
    """One episode in chunks of 2 steps. Observation, action and state count up from `start`."""
    from ray.rllib.env.single_agent_episode import SingleAgentEpisode

    episode = SingleAgentEpisode(observations=[np.float32([start])])
    for t in range(start, start + length):
        last, outputs = t == start + length - 1, {"state_out": {"h": np.float32([t + 1])}}
        episode.add_env_step(np.float32([t + 1]), t, t, terminated=last, extra_model_outputs=outputs)
        if last or len(episode) == 2:
            chunk, episode = episode, None if last else episode.cut(len_lookback_buffer=1)
            yield chunk.to_numpy()


def test_sequences_cross_chunks_and_start_from_the_state_before_them(replay_class, storage):
    replay = replay_class(buffer=storage, alpha=0)
    for chunk in [*chunks_with_states(5, start=0), *chunks_with_states(2, start=10)]:
        replay.add(chunk)
    episodes = replay.sample(600, batch_length_T=3, to_numpy=True)
    assert 600 <= sum(map(len, episodes)) < 603
    found = {(tuple(e.get_actions()), e.is_terminated, e.t_started) for e in episodes}
    assert found == {
        *[((0, 1, 2), False, 0), ((1, 2, 3), False, 1), ((2, 3, 4), True, 2), ((3, 4), True, 3)],
        *[((4,), True, 4), ((10, 11), True, 0), ((11,), True, 1)],
    }
    for episode in episodes:
        first = episode.get_actions(0)
        assert plain(episode.get_observations()) == [[first + t] for t in range(len(episode) + 1)]
        assert plain(episode.get_extra_model_outputs("state_out", 0)) == {"h": [first + 1]}
        before = episode.get_extra_model_outputs("state_out", -1, neg_index_as_lookback=True)
        assert plain(before) == {"h": [first if episode.t_started else 0]}


def test_a_sequences_priority_leaves_out_burn_in_and_padding(replay_class):
    replay = replay_class()
    replay.add(list(chunks_with_states(4, start=0)))
    episodes = replay.sample(300, batch_length_T=4, min_batch_length_T=1)
    replay.update_priorities(np.tile([100.0, 10, 20, 30], (len(episodes), 1)), "default_policy")
    expected = [0.9 * 30 + 0.1 * 20, 0.9 * 20 + 0.1 * 15, 10, 100]
    assert next(replay.buffer.scan(4)).priorities.tolist() == pytest.approx(expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"n_step": 2}, "n_step must be 1"), ({"min_batch_length_T": 2}, "burn_in_len=2")],
)
def test_sequences_that_cannot_be_learned_from_are_refused(replay_class, options, message):
    (replay := replay_class()).add(list(chunks_with_states(2, start=0)))
    with pytest.raises(rollstore.ConfigError, match=message):
        replay.sample(4, batch_length_T=4, **options)


def trained(config, replay_class, iterations, model, **replay):
    """The algorithm's modules and its buffer."""
    algorithm = (
        config.env_runners(rollout_fragment_length=8)
        .training(lr=5e-3, gamma=0.9, epsilon=[[0, 0.5], [1, 0.5]], train_batch_size_per_learner=64)
        .training(num_steps_sampled_before_learning_starts=64, target_network_update_freq=32)
        .training(replay_buffer_config={"type": replay_class, **replay})
        .reporting(min_sample_timesteps_per_iteration=400, min_time_s_per_iteration=0)
        .rl_module(model_config={"fcnet_hiddens": [16], "head_fcnet_hiddens": [16]} | model)
        .debugging(seed=0)
        .build_algo()
    )
    try:
        for _ in range(iterations):
            algorithm.train()
        return algorithm.env_runner.module, algorithm.local_replay_buffer.buffer
    finally:
        algorithm.stop()


LSTM = {"use_lstm": True, "lstm_cell_size": 16, "max_seq_len": 4}


class Recall(gymnasium.Env):
    """Shows a cue, and pays for naming it at the third step. Without memory, that is a guess."""

    observation_space, action_space = spaces.Box(-1, 2, (2,)), spaces.Discrete(2)

    def __init__(self, config=None):
        pass

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue, self.time = int(self.np_random.integers(2)), 0
        return np.float32([2 * self.cue - 1, 0]), {}

    def step(self, action):
        self.time += 1
        ended = self.time == 3
        return np.float32([0, min(self.time, 2)]), float(ended and action == self.cue), ended, False, {}


def greedy(module, observations, torch):
    """The last action."""
    state = {name: part[None] for name, part in module.get_initial_state().items()}
    for obs in observations:
        obs = torch.tensor([[obs]] if state else [obs], dtype=torch.float32)
        outputs = module.forward_inference({"obs": obs} | ({"state_in": state} if state else {}))
        state = outputs.get("state_out", {})
    return int(outputs["actions"])


@pytest.mark.usefixtures("cluster")
def test_a_recurrent_dqn_learns_to_remember(replay_class, torch):
    from ray.rllib.algorithms.dqn import DQNConfig

    module, buffer = trained(DQNConfig().environment(Recall), replay_class, 4, LSTM)
    assert [greedy(module, [[cue, 0], [0, 1], [0, 2]], torch) for cue in (-1, 1)] == [0, 1]
    episodes = buffer.sample(50, unit="episodes")
    later = np.flatnonzero(episodes["t"])
    assert (episodes["state"]["h"][later] == episodes["next_state"]["h"][later - 1]).all()
    assert len(set(episodes.priorities)) > 10


def contrarians(in_turns):
    from ray.rllib.env.multi_agent_env import MultiAgentEnv

    class Contrarians(MultiAgentEnv):
        """Two agents are paid for naming the sign that they see, and one for naming the other."""

        def __init__(self, config=None):
            super().__init__()
            self.agents = self.possible_agents = ["same_1", "same_2", "other_1"]
            self.observation_spaces = dict.fromkeys(self.agents, spaces.Box(-1, 1, (1,)))
            self.action_spaces = dict.fromkeys(self.agents, spaces.Discrete(2))
            self.rng = np.random.default_rng(0)

        def show(self):
            movers = [self.agents[self.time % 3]] if in_turns and self.time < 6 else self.agents
            self.signs = {agent: int(self.rng.integers(2)) for agent in movers}
            return {agent: np.float32([2 * sign - 1]) for agent, sign in self.signs.items()}

        def reset(self, *, seed=None, options=None):
            self.time = 0
            return self.show(), {}

        def step(self, actions):
            rewards = {a: float((actions[a] == self.signs[a]) == a.startswith("same")) for a in actions}
            self.time += 1
            return self.show(), rewards, {"__all__": self.time == 6}, {"__all__": False}, {}

    return Contrarians


@pytest.mark.usefixtures("cluster")
@pytest.mark.parametrize(("in_turns", "model"), [(False, {}), (True, {}), (True, LSTM)])
def test_each_module_learns_from_its_own_agents(replay_class, torch, tmp_path, in_turns, model):
    from ray.rllib.algorithms.dqn import DQNConfig

    config = DQNConfig().environment(contrarians(in_turns))
    config.multi_agent(policies={"same", "other"}, policy_mapping_fn=lambda agent, *_, **__: agent[:-2])
    modules, buffer = trained(config, replay_class, 2, model, buffer=f"sqlite:///{tmp_path}/replay.db")
    learned = {
        name: [greedy(modules[name], [[sign]], torch) for sign in (-1, 1)] for name in ("same", "other")
    }
    assert learned == {"same": [0, 1], "other": [1, 0]}
    with buffer:
        episodes = buffer.sample(100, unit="episodes")
    assert set(np.diff(episodes.offsets)) == {2 if in_turns else 6}
    assert set(zip(episodes["agent"], episodes["module"], strict=True)) == {
        ("same_1", "same"),
        ("same_2", "same"),
        ("other_1", "other"),
    }
    right = (episodes["obs"][:, 0] > 0) == episodes["action"]
    assert (episodes["reward"] == (right == (np.array(episodes["module"]) == "same"))).all()


def test_td_errors_reach_the_steps_of_their_module_and_an_idle_module_holds_up_nothing(replay_class):
    from ray.rllib.env.multi_agent_episode import MultiAgentEpisode

    game = MultiAgentEpisode(agent_to_module_mapping_fn=lambda agent, _: agent.upper())
    game.add_env_reset(observations=dict.fromkeys("abc", np.zeros(1)))
    for t in range(3):
        game.add_env_step(dict.fromkeys("ab", np.zeros(1)), {"a": t, "b": 10 + t}, dict.fromkeys("ab", 0))
    (replay := replay_class()).add(game)
    restored = replay_class()
    restored.set_state(replay.get_state())
    episodes = restored.sample(100)
    assert [episode.module_id for episode in episodes] in (
        ["A"] * 100 + ["B"] * 100,
        ["B"] * 100 + ["A"] * 100,
    )
    for module in "AB":
        restored.update_priorities([e.actions[0] + 0.5 for e in episodes if e.module_id == module], module)
    (batch,) = restored.buffer.scan(9)
    assert batch.priorities.tolist() == (batch["action"] + 0.5).tolist()
