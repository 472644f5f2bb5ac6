import collections
import copy

import numpy as np
import pytest
from gymnasium import spaces

import rollstore
from tests.contrib.trainers.counting import plain

pettingzoo = pytest.importorskip("pettingzoo")
recorders = pytest.importorskip("rollstore_contrib.trainers.pettingzoo")

FIELDS = ("obs", "action", "reward", "next_obs", "terminated", "truncated")


class Relay(pettingzoo.ParallelEnv):
    """Each agent lives from one time to another, sees the time as a list, and is paid the time."""

    metadata, render_mode = {"name": "relay"}, None
    lives = {"early": (0, 2), "steady": (0, 4), "late": (1, 4)}  # noqa: RUF012
    possible_agents = list(lives)  # noqa: RUF012

    def observation_space(self, agent):
        return spaces.Box(0, 9, (1,))

    def action_space(self, agent):
        return spaces.Discrete(9)

    def reset(self, seed=None, options=None):
        self.time, self.agents = 0, ["early", "steady"]
        return {agent: [0] for agent in self.agents}, {agent: {} for agent in self.agents}

    def step(self, actions):
        self.time = time = self.time + 1
        seen = [agent for agent, (first, last) in self.lives.items() if first <= time <= last]
        self.agents = [agent for agent in seen if time < self.lives[agent][1]]
        values = [lambda _: [time], lambda _: time, lambda a: (a, time) == ("early", 2), lambda _: time == 4]
        return tuple({agent: value(agent) for agent in seen} for value in [*values, lambda _: {}])


def episodes_by_agent(buffer):
    episodes = collections.defaultdict(list)
    for batch in buffer.scan(1000):
        for number, record in zip(batch.episodes.tolist(), batch.records(), strict=True):
            episodes[record["agent"], number].append([plain(record[field]) for field in FIELDS])
    return sorted(((agent, steps) for (agent, _), steps in episodes.items()), key=lambda pair: pair[0])


def play_turns(env, seed, stop_at_the_end=False):
    """Play at random, and give each agent's steps as `last` showed them."""
    rng, steps, moves = np.random.default_rng(seed), collections.defaultdict(list), {}
    env.reset(seed=seed)
    for turn, agent in enumerate(env.agent_iter()):
        obs, reward, *flags, _ = copy.deepcopy(env.last())
        if agent in moves:
            steps[agent].append([*moves.pop(agent), reward, plain(obs), *flags])
        if turn == 300 or (any(flags) and stop_at_the_end):
            break
        mask = obs["action_mask"] if isinstance(obs, dict) else np.ones(env.action_space(agent).n)
        moves[agent] = plain(obs), None if any(flags) else int(rng.choice(np.flatnonzero(mask)))
        env.step(moves[agent][1])
    return sorted(steps.items())


def test_agents_that_come_and_go_each_have_an_episode(open_buffer):
    env = recorders.RecordParallelTransitions(Relay(), open_buffer(indexed=["agent"]), version=3)
    for _ in range(2):
        env.reset()
        while env.agents:
            env.step(dict.fromkeys(env.possible_agents, env.time))
    assert episodes_by_agent(env.buffer) == [
        (agent, [[[t], t, t + 1, [t + 1], (agent, t) == ("early", 1), t == 3] for t in range(*life)])
        for agent, life in sorted(Relay.lives.items())
        for _ in range(2)
    ]
    batch = env.buffer.sample(20, unit="episodes", where={"agent": "late"})
    assert (batch["obs"].dtype, set(batch.versions), len(set(batch["game"]))) == (np.float32, {3}, 2)
    assert batch["turn"].tolist() == [1, 2, 3] * 20


def test_no_steps_are_linked_across_a_refused_write_or_a_reset():
    env = recorders.RecordParallelTransitions(Relay(), rollstore.open(capacity=1, on_full="error"))
    env.reset()
    env.step({"steady": 0})
    with pytest.raises(rollstore.FullError):
        env.step({"steady": 1})
    env.buffer.reconfigure(capacity=9)
    env.step({"steady": 2})
    env.reset()
    env.step({"steady": 3})
    assert [[step[1] for step in steps] for _, steps in episodes_by_agent(env.buffer)] == [[0], [2], [3]]


def turn_based(name):
    if name == "generated":  # agents come and go, and every look at an observation gives another
        from pettingzoo.test.example_envs import generated_agents_env_v0

        return generated_agents_env_v0.env()
    return pettingzoo.make("aec", f"classic/{name}")


@pytest.mark.parametrize("name", ["tictactoe-v3", "connect_four-v3", "rps-v2", "generated"])
def test_turns_are_recorded_as_each_agent_saw_them(open_buffer, name):
    env = recorders.RecordTurnTransitions(turn_based(name), open_buffer())
    seen = play_turns(env, seed=1)
    assert len(seen) >= 2
    assert episodes_by_agent(env.buffer) == seen


def test_the_loser_gets_its_reward_although_the_loop_stops_at_the_end_of_the_game():
    env = recorders.RecordTurnTransitions(turn_based("connect_four-v3"), rollstore.open())
    play_turns(env, seed=1, stop_at_the_end=True)
    assert episodes_by_agent(env.buffer) == play_turns(turn_based("connect_four-v3"), seed=1)
    assert sorted(steps[-1][2] for _, steps in episodes_by_agent(env.buffer)) == [-1, 1]


@pytest.mark.filterwarnings("ignore")
def test_the_wrappers_pass_the_checks_of_pettingzoo():
    from pettingzoo.test import api_test, parallel_api_test

    turns, parallel = rollstore.open(), rollstore.open()
    api_test(recorders.RecordTurnTransitions(turn_based("tictactoe-v3"), turns), 20)
    rps = pettingzoo.make("parallel", "classic/rps-v2")
    parallel_api_test(recorders.RecordParallelTransitions(rps, parallel), 20)
    assert len(turns) and len(parallel)


def test_agents_that_numpy_numbers_are_found_by_number():
    class Numbered(Relay):
        lives = dict.fromkeys(np.arange(2), (0, 4))

        def reset(self, seed=None, options=None):
            self.time, self.agents = 0, list(self.lives)
            return {agent: [0] for agent in self.agents}, {}

    env = recorders.RecordParallelTransitions(Numbered(), rollstore.open(indexed=["agent"]))
    env.reset()
    env.step({agent: agent + 5 for agent in env.agents})
    assert env.buffer.sample(1, where={"agent": 1}, timeout=0)["action"].tolist() == [6]
