import copy
import io
import pickle
import threading

import gymnasium
import numpy as np
import pytest

import rollstore
from rollstore.strategies import Prioritized
from rollstore.units import NStep, Slices
from rollstore_contrib.trainers.gymnasium import RecordTransitions

pytestmark = pytest.mark.torch


@pytest.fixture
def rl(torch):
    pytest.importorskip("torchrl")
    import torchrl.collectors
    import torchrl.trainers

    torch.manual_seed(0)
    return torchrl


@pytest.fixture
def replay_class(rl):
    from rollstore_contrib.trainers.torchrl import RollstoreReplayBuffer

    return RollstoreReplayBuffer


def cartpole(limit=500):
    from torchrl import envs

    inner = envs.GymEnv("CartPole-v1", categorical_action_encoding=True)
    env = envs.TransformedEnv(inner, envs.Compose(envs.StepCounter(limit), envs.InitTracker()))
    env.set_seed(0)
    return env


def collected(rl, frames=120, limit=12, **options):
    """The batches of two environments, of 20 steps each."""
    env = rl.envs.SerialEnv(2, lambda: cartpole(limit))
    env.set_seed(0)
    collector = rl.collectors.Collector(env, None, frames_per_batch=40, total_frames=frames, **options)
    try:
        return [batch if batch is None else batch.clone() for batch in collector]
    finally:
        collector.shutdown()


def leaves(steps):
    entries = steps.exclude("index", "priority_weight").items(True, True)
    return {key: (tensor.dtype, tensor.tolist()) for key, tensor in entries}


def step_counts(buffer):
    episodes = {}
    for batch in buffer.scan(10_000):
        for number, count in zip(batch.episodes.tolist(), batch["step_count"][:, 0].tolist(), strict=True):
            episodes.setdefault(number, []).append(count)
    return sorted(episodes.values())


def q_learning(rl, env):
    network = rl.modules.MLP(in_features=4, out_features=2, num_cells=[64, 64])
    policy = rl.modules.QValueActor(network, in_keys=["observation"], spec=env.action_spec)
    loss = rl.objectives.DQNLoss(policy, action_space=env.action_spec, double_dqn=True)
    loss.make_value_estimator(gamma=0.98)
    return policy, loss


def test_samples_hold_what_the_built_in_buffer_holds(rl, replay_class, open_buffer):
    ours = replay_class(100, buffer=open_buffer())
    theirs = rl.data.TensorDictReplayBuffer(storage=rl.data.LazyTensorStorage(120))
    for batch in collected(rl):
        assert ours.extend(batch).shape == (2, 20)
        theirs.extend(batch.reshape(-1).exclude("index"))
    sample = ours.sample(64)
    assert leaves(sample) == leaves(theirs[sample["index"]]) == leaves(ours[sample["index"]])
    assert leaves(ours[:]) == leaves(theirs[20:])
    assert leaves(ours[9:2:-3]) == leaves(theirs[[29, 26, 23]])
    assert leaves(ours[-1]) == leaves(ours[119]) == leaves(theirs[119])
    with pytest.raises(IndexError, match="evicted"):
        ours[0]
    assert (len(ours), ours.write_count, ours.stats()["capacity"]) == (100, 120, 100)
    ours.empty()
    assert (len(ours), ours.write_count, len(ours[:])) == (0, 0, 0)


@pytest.mark.parametrize("path", ["batches", "flat", "no ids", "padded", "direct", "each step"])
def test_episodes_run_across_batches_however_a_collector_gives_them(rl, replay_class, path):
    replay, batches = replay_class(), collected(rl, split_trajs=path == "padded")
    if path in ("direct", "each step"):
        collected(rl, replay_buffer=replay, extend_buffer=path == "direct")
    else:
        forms = {"flat": lambda batch: batch.reshape(-1), "no ids": lambda batch: batch.exclude("collector")}
        for batch in batches:
            replay.extend(forms.get(path, copy.copy)(batch))
    episodes = step_counts(replay.buffer)
    assert sum(map(len, episodes)) == 120
    assert all(counts == list(range(len(counts))) for counts in episodes)


def test_rollouts_that_stop_midway_are_not_joined(replay_class):
    replay, env = replay_class(), cartpole()
    for _ in range(3):
        replay.extend(env.rollout(3))
    for step in env.rollout(2):
        assert isinstance(replay.add(step), int)
    assert step_counts(replay.buffer) == [[0, 1], *[[0, 1, 2]] * 3]


def test_workers_of_a_collector_write_to_shared_storage(rl, replay_class, open_sqlite):
    def collector(replay):
        options = {"frames_per_batch": 40, "total_frames": 120, "replay_buffer": replay}
        return rl.collectors.MultiSyncCollector([cartpole, cartpole], None, **options)

    with pytest.raises(rollstore.ConfigError, match="other processes cannot write"):
        collector(replay_class())
    workers = collector(replay := replay_class(buffer=open_sqlite()))
    try:
        list(workers)
    finally:
        workers.shutdown()
    assert len(replay) == replay.write_count == 120
    assert all(counts == list(range(len(counts))) for counts in step_counts(replay.buffer))


def test_td_errors_set_shares_and_weights(replay_class, torch):
    replay = replay_class(strategy=Prioritized(alpha=0.5, beta=0.7))
    replay.extend(cartpole().rollout(4))
    sample = replay.sample(200)
    replay.update_tensordict_priority(sample.set("td_error", (sample["index"] + 1.0) ** 2))
    sample = replay.sample(5000)
    assert (torch.bincount(sample["index"]) / 5000).tolist() == pytest.approx([0.1, 0.2, 0.3, 0.4], abs=0.03)
    torch.testing.assert_close(sample["priority_weight"], (sample["index"] + 1.0) ** -0.7)


def test_n_step_targets_are_discounted_by_the_steps_taken(rl, replay_class, torch):
    replay = replay_class(unit=NStep(3, gamma=0.5))
    replay.extend(cartpole(limit=4).rollout(4))
    sample = replay.sample(100).set(("next", "state_value"), torch.full((100, 1), 8.0))
    targets = rl.objectives.value.TD0Estimator(gamma=0.5, value_network=None).value_estimate(sample)
    found = set(zip(sample["index"].tolist(), targets[:, 0].tolist(), strict=True))
    assert found == {(0, 1.75 + 1), (1, 1.75 + 1), (2, 1.5 + 2), (3, 1 + 4)}


@pytest.mark.parametrize("pad", [False, True])
def test_slices_train_a_recurrent_policy_and_take_a_priority_for_each_step(rl, replay_class, torch, pad):
    from tensordict.nn import TensorDictModule, TensorDictSequential

    lstm = rl.modules.LSTMModule(input_size=4, hidden_size=8, in_key="observation", out_key="features")
    env = cartpole(limit=6).append_transform(lstm.make_tensordict_primer())
    head = TensorDictModule(torch.nn.Linear(8, 2), ["features"], ["action_value"])
    policy = TensorDictSequential(lstm, head, rl.modules.QValueModule(spec=env.action_spec))
    replay = replay_class(unit=Slices(4, pad=pad), strategy="prioritized", batch_size=64)
    replay.extend(env.rollout(30, policy, break_when_any_done=False))
    sample = replay.sample()
    real = sample["collector", "mask"]
    assert (sample.shape, sample.names, bool(real.all())) == ((16, 4), [None, "time"], not pad)
    counts = sample["step_count"][..., 0]
    assert (counts == counts[:, :1] + torch.arange(4))[real].all()
    with rl.modules.set_recurrent_mode(True):  # from the stored states, the policy does again what it did
        again = policy(sample.clone())
    torch.testing.assert_close(again["action_value"][real], sample["action_value"][real])
    rl.objectives.DQNLoss(policy, action_space=env.action_spec)(sample)["loss"].backward()
    replay.update_tensordict_priority(sample)
    errors = dict(
        zip(sample["index"][real].tolist(), sample["td_error"][real].flatten().tolist(), strict=True)
    )
    assert replay.buffer.get(list(errors)).priorities.tolist() == pytest.approx(list(errors.values()))
    with pytest.raises(rollstore.ConfigError, match="multiple of 4"):
        replay_class(unit=Slices(4)).sample(6)


def test_torchrls_burn_in_takes_the_steps_in_front_of_a_slice(rl, replay_class):
    lstm = rl.modules.LSTMModule(input_size=4, hidden_size=8, in_key="observation", out_key="features")
    replay = replay_class(unit=Slices(3, burn_in=2), transform=rl.envs.BurnInTransform([lstm], burn_in=2))
    env = cartpole(limit=6).append_transform(lstm.make_tensordict_primer())
    ids = replay.extend(env.rollout(6))
    sample = replay.sample(60)
    assert sample.shape == (20, 3)
    assert sample["index"].tolist() == ids[sample["step_count"][..., 0]].tolist()


@pytest.mark.parametrize("way", ["state_dict", "dumps", "pickle"])
def test_a_checkpoint_brings_back_steps_priorities_and_the_count(replay_class, storage, tmp_path, torch, way):
    replay, restored = replay_class(buffer=storage), replay_class()
    replay.update_priority(replay.extend(cartpole().rollout(3)), torch.tensor([5, 6, 7]))
    if way == "state_dict":
        torch.save(replay.state_dict(), file := io.BytesIO())
        restored.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    elif way == "dumps":
        replay.dumps(tmp_path / "checkpoint")
        restored.loads(tmp_path / "checkpoint")
    else:
        restored = pickle.loads(pickle.dumps(replay))
    assert leaves(restored[:]) == leaves(replay[:])
    assert next(restored.buffer.scan(9)).priorities.tolist() == [5, 6, 7]
    restored.extend(cartpole().rollout(2))
    assert (len(restored), restored.write_count) == (5, 5)


def test_a_loss_trains_on_a_mix_with_recorded_steps_and_others_read_the_usual_fields(rl, replay_class):
    recorder = RecordTransitions(gymnasium.make("CartPole-v1"), rollstore.open())
    first, _ = recorder.reset(seed=5)
    recorder.step(1)
    replay = replay_class(reader=lambda online: rollstore.mix([(recorder.buffer, 0.25), (online, 0.75)]))
    replay.extend(steps := (env := cartpole()).rollout(5))
    sample = replay.sample(16)
    assert sample["observation"].tolist().count(first.tolist()) == 4
    q_learning(rl, env)[1](sample)["loss"].backward()
    replay.update_tensordict_priority(sample)
    assert next(recorder.buffer.scan(1)).priorities[0] != 1
    (batch,) = replay.buffer.scan(9)
    assert (batch["reward"].tolist(), batch["terminated"].tolist()) == ([1] * 5, [False] * 5)
    assert batch["next_obs"].tolist() == steps["next", "observation"].tolist()


@pytest.mark.parametrize("keys", ["observation", "pixels", ["pixels", "task"]])
def test_groups_of_agents_text_and_awkward_names_come_back(replay_class, torch, keys):
    from tensordict import NonTensorStack, TensorDict

    def side(time, **more):
        agents = TensorDict({"observation": time.expand(3, 2, 1), **more}, [3, 2])
        return {"pixels": time.byte().expand(3, 4, 4), "task": torch.zeros(3), "agents": agents}

    time, never = torch.arange(3.0).reshape(3, 1, 1), torch.zeros(3, 1, dtype=torch.bool)
    later = side(time + 1, reward=torch.ones(3, 2, 1)) | dict.fromkeys(
        ("done", "terminated", "truncated"), never
    )
    now = side(time, action=torch.ones(3, 2)) | {"next_move": torch.ones(3), "reward": torch.ones(3, 1)}
    steps = TensorDict(now | {"next": later}, [3])
    replay = replay_class(observation_keys=keys)
    replay.extend(steps.clone().set("note", NonTensorStack("a", "b", "c")))
    assert leaves(replay[:].exclude("note")) == leaves(steps)
    assert list(replay[:]["note"]) == ["a", "b", "c"]
    assert len(set(next(replay.buffer.scan(3)).episodes)) == 1


def test_transforms_prefetching_seeds_and_waiting_work_as_in_torchrl(rl, replay_class, open_sqlite, torch):
    scaling = rl.envs.RewardScaling(loc=0, scale=3, in_keys=[("next", "reward")])
    replay = replay_class(buffer=open_sqlite(), batch_size=8, prefetch=2, transform=scaling)
    other = replay_class(buffer=open_sqlite())
    (writing := threading.Timer(0.1, other.extend, [cartpole().rollout(8)])).start()
    assert replay.sample(wait=True, timeout=30)["next", "reward"].tolist() == [[3]] * 8
    writing.join()
    replay.shutdown()
    draws = [(torch.manual_seed(seed), other.sample(20)["index"].tolist())[1] for seed in (1, 1, 2)]
    assert draws[0] == draws[1] != draws[2]
    with pytest.raises(rollstore.ConfigError, match=r"buffer\.update"):
        other["action"] = torch.zeros(8)


def test_dqn_learns_cartpole_in_torchrls_trainer(rl, replay_class, torch):
    from tensordict.nn import TensorDictSequential

    policy, loss = q_learning(rl, env := cartpole())
    explorer = TensorDictSequential(policy, rl.modules.EGreedyModule(env.action_spec, 0.2, 0.2))
    trainer = rl.trainers.Trainer(
        collector=rl.collectors.Collector(env, explorer, frames_per_batch=100, total_frames=5000),
        total_frames=5000,
        frame_skip=1,
        loss_module=loss,
        optimizer=torch.optim.Adam(loss.parameters(), 2e-3),
        optim_steps_per_batch=20,
        progress_bar=False,
    )
    replay = replay_class(5000, strategy="prioritized", unit=NStep(3, gamma=0.98))
    rl.trainers.ReplayBufferTrainer(replay, batch_size=128).register(trainer)
    trainer.register_op("post_optim", rl.objectives.SoftUpdate(loss, tau=0.05).step)
    trainer.train()
    lengths = list(map(len, step_counts(replay.buffer)))
    print(f"the longest episodes: {lengths[-5:]}")
    assert np.mean(lengths[-5:]) >= 120  # a random policy's five longest average about 65
    assert len(set(next(replay.buffer.scan(5000)).priorities)) > 1000
