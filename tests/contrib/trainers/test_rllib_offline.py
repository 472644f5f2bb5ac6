import contextlib
import json
import sqlite3
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import rollstore
from rollstore_contrib.trainers.gymnasium import RecordTransitions
from tests.contrib.trainers.counting import OBSERVATION_SPACES, Counting, plain

pytestmark = [pytest.mark.torch, pytest.mark.xdist_group("ray")]

SHARED = Path(__file__).parents[4] / "shared" / "data" / "rllib"
needs_shared = pytest.mark.skipif(not SHARED.is_dir(), reason="RLlib's files in ../shared/data are absent")
TORQUE = spaces.Box(-2, 6, (1,), np.float32)


@pytest.fixture
def configure(torch, cluster):
    integration = pytest.importorskip("rollstore_contrib.trainers.rllib")
    from ray.rllib.algorithms import BCConfig, MARWILConfig

    def configured(env, source, algorithm="BC", **offline):
        defaults = {
            "input_": source,
            "offline_data_class": integration.RollstoreOfflineData,
            "dataset_num_iters_per_learner": 1,
            "map_batches_kwargs": {"concurrency": 1},
        }
        return (
            {"BC": BCConfig, "MARWIL": MARWILConfig}[algorithm]()
            .environment(observation_space=env.observation_space, action_space=env.action_space)
            .offline_data(**defaults | offline)
            .training(lr=1e-3, train_batch_size_per_learner=1024)
            .debugging(seed=0)
        )

    return configured


@pytest.fixture
def url(tmp_path):
    return f"sqlite:///{tmp_path}/buffer.db"


def rows_for_rllib(config):
    return config.offline_data_class(config).data.take_all()


def record(buffer, env, steps):
    env = RecordTransitions(env, buffer)
    env.action_space.seed(0)
    env.reset(seed=0)
    for _ in range(steps):
        if any(env.step(env.action_space.sample())[2:4]):
            env.reset()


def train(config, updates, folder):
    """The policy, restored from a checkpoint, and the loss of each update."""
    from ray.rllib.core.rl_module import RLModule

    algorithm = config.build_algo()
    try:
        losses = [algorithm.train()["learners"]["default_policy"]["policy_loss"] for _ in range(updates)]
        checkpoint = Path(algorithm.save_to_path(folder / "checkpoint"))
    finally:
        algorithm.stop()
    policy = RLModule.from_checkpoint(checkpoint / "learner_group/learner/rl_module/default_policy")
    return policy, losses


def greedy_return(policy, env, torch, episodes=10):
    total = 0
    for seed in range(episodes):
        (obs, _), ended = env.reset(seed=seed), False
        while not ended:
            logits = policy.forward_inference({"obs": torch.as_tensor(obs)[None]})["action_dist_inputs"]
            obs, reward, *flags, _ = env.step(int(logits.argmax()))
            total, ended = total + reward, any(flags)
    return total / episodes


def sql_table_of(source, path):
    """As a warehouse would hold it: plain numbers, and none of RLlib's columns."""
    from rollstore_contrib.data import import_data

    with rollstore.open() as buffer, contextlib.closing(sqlite3.connect(path)) as database, database:
        import_data(source, buffer)
        database.execute(
            "CREATE TABLE steps (state TEXT, action INT, reward REAL, next_state TEXT, done INT)"
        )
        rows = [
            (json.dumps(s["obs"]), s["action"], s["reward"], json.dumps(s["next_obs"]), s["terminated"])
            for s in plain(next(buffer.scan(len(buffer))).records())
        ]
        database.executemany("INSERT INTO steps VALUES (?, ?, ?, ?, ?)", rows)
    return f"sqlite:///{path}"


@needs_shared
@pytest.mark.parametrize("source", ["json", "sql"])
def test_cloning_an_expert_balances_cartpole(configure, open_sqlite, url, tmp_path, torch, source):
    from rollstore_contrib.data import import_data

    expert, env = SHARED / "cartpole_large.json", gymnasium.make("CartPole-v1")
    if source == "sql":
        import_data(sql_table_of(expert, tmp_path / "warehouse.db"), open_sqlite(), table="steps")
    else:
        import_data(expert, open_sqlite())
    policy, _ = train(configure(env, url), 100, tmp_path)
    mean_return = greedy_return(policy, env, torch)
    print(f"mean return: {mean_return}")
    assert mean_return >= 300


@needs_shared
def test_cloning_runs_on_continuous_actions(configure, open_sqlite, url, tmp_path):
    from rollstore_contrib.data import import_data

    import_data(SHARED / "pendulum_large.json", open_sqlite(), done_means="truncated")
    config = configure(gymnasium.make("Pendulum-v1"), url, actions_in_input_normalized=True)
    _, losses = train(config, 30, tmp_path)
    first_epoch, last_epoch = np.mean(losses[:6]), np.mean(losses[-6:])
    print(f"mean loss: from {first_epoch} to {last_epoch}")
    assert last_epoch < first_epoch / 2


@pytest.mark.parametrize("source", ["buffer", "exported files"])
def test_marwil_trains_on_whole_episodes(configure, open_sqlite, url, tmp_path, source):
    import msgpack_numpy
    import ray.data
    from ray.rllib.env.single_agent_episode import SingleAgentEpisode

    env = Counting()
    record(open_sqlite(), env, 8)
    config = configure(env, url, "MARWIL", input_read_episodes=True, input_read_batch_size=3)
    if source == "buffer":
        rows = rows_for_rllib(config)
    else:
        from rollstore_contrib.data import export_data

        export_data(open_sqlite(), files := str(tmp_path / "episodes"), format="rllib")
        config.offline_data(input_=files, offline_data_class=None)
        rows = ray.data.read_parquet(files).take_all()
    episodes = [SingleAgentEpisode.from_state(msgpack_numpy.unpackb(row["item"])) for row in rows]
    assert [
        (plain(e.get_observations()), plain(e.get_actions()), plain(e.get_rewards())) for e in episodes
    ] == [
        (
            [steps[0]["obs"], *(s["next_obs"] for s in steps)],
            [s["action"] for s in steps],
            [1, 2, 3][: len(steps)],
        )
        for steps in env.log
    ]
    assert [(e.is_terminated, e.is_truncated) for e in episodes] == [
        (True, False),
        (False, True),
        (False, True),
    ]
    _, losses = train(config.training(train_batch_size_per_learner=8), 2, tmp_path)
    assert np.isfinite(losses).all()


@pytest.mark.parametrize(("normalized", "actions"), [(False, [-1, 0, 1]), (True, [-2, 2, 6])])
def test_bare_pairs_from_several_buffers_are_enough_to_clone(configure, tmp_path, normalized, actions):
    paths = [str(tmp_path / name) for name in ("a.db", "b.db")]
    for path, torques in zip(paths, [(-2, 2), (6,)], strict=True):
        with rollstore.open(path, name="expert") as buffer:
            buffer.write({"obs": [0.5, torque], "action": torque, "note": None} for torque in torques)
    settings = {"input_read_method_kwargs": {"name": "expert"}, "actions_in_input_normalized": normalized}
    rows = rows_for_rllib(configure(Counting(action_space=TORQUE), paths, **settings))
    assert sorted(plain([[row["obs"], row["actions"]] for row in rows])) == [
        [[0.5, torque], [action]] for torque, action in zip((-2, 2, 6), actions, strict=True)
    ]
    assert {(row["obs"].dtype.name, row["rewards"], row["terminateds"]) for row in rows} == {
        ("float32", 0, False)
    }


@pytest.mark.parametrize("kind", ["dict", "tuple"])
def test_nested_observations_reach_rllib_in_their_space(configure, open_sqlite, url, kind):
    env = Counting(kind=kind)
    record(open_sqlite(), env, 5)
    config = configure(env, url)
    (batch,) = config.offline_data_class(config).data.iter_batches()
    assert sorted(map(repr, plain(list(batch["obs"])))) == sorted(repr(s["obs"]) for e in env.log for s in e)
    assert all(OBSERVATION_SPACES[kind].contains(obs) for obs in batch["obs"])


@pytest.mark.parametrize(
    ("records", "options", "message"),
    [
        ([], {}, "is empty"),
        ([], {"input_read_method_kwargs": {"name": "other"}}, "no buffer"),
        ([], {"input_read_sample_batches": True}, "does not apply"),
        ([{"obs": [0, 0], "action": 1}], {"algorithm": "MARWIL"}, "needs the fields.*reward"),
        ([{"obs": [0, 0], "action": 1}], {"input_read_episodes": True}, "needs the fields.*next_obs"),
        ([{"obs": [0, 0, 0], "action": 1}], {}, "'obs' has shape"),
    ],
)
def test_unusable_input_is_refused_before_training(configure, open_sqlite, url, records, options, message):
    open_sqlite().write(records)
    config = configure(Counting(), url, **options)
    with pytest.raises(rollstore.RollstoreError, match=message):
        config.offline_data_class(config)
