"""All forms that RLlib's own writers make, for each kind of space."""

import itertools

import numpy as np
import pytest

from tests.contrib.data.samples import assert_equal, column, episode_lengths, parquet, stacked
from tests.support.ray_cluster import ray_cluster

pytestmark = [pytest.mark.torch, pytest.mark.xdist_group("ray")]
LENGTHS = (2, 1, 3)  # the first is as long as the tuples
SPACES = {
    "box": lambda n: np.float32([n, n + 0.5]),
    "tuple": lambda n: (np.int64(n), np.float32([n, -n, 0.5])),
    "tuple of numbers": lambda n: (np.int64(n), np.int64(10 + 2 * n)),
    "dict": lambda n: {"place": np.float32([n]), "both": (np.int64(n), np.float32([n, 1]))},
}


def listed(value):
    if isinstance(value, dict):
        return {key: listed(part) for key, part in value.items()}
    return [listed(part) for part in value] if isinstance(value, tuple) else value


def values(kind, numbers):
    return stacked([listed(SPACES[kind](number)) for number in numbers])


def spans():
    return [range(10 * episode, 10 * episode + length) for episode, length in enumerate(LENGTHS)]


def assert_the_steps(imported, path, kind):
    def numbers(value):
        """JSON has no dtypes, and a Tuple of numbers of one type becomes an array."""
        if isinstance(value, dict):
            return {key: numbers(part) for key, part in value.items()}
        if isinstance(value, tuple):
            return np.stack(value, 1) * 1.0 if kind == "tuple of numbers" else tuple(map(numbers, value))
        return value.astype(float)

    buffer, report = imported(path)
    steps = list(itertools.chain(*spans()))
    assert (report.layout, report.warnings, episode_lengths(buffer)) == ("rllib", [], list(LENGTHS))
    for field, shift in {"obs": 0, "next_obs": 1, "action": 100}.items():
        assert_equal(numbers(column(buffer, field)), numbers(values(kind, [step + shift for step in steps])))
    assert (column(buffer, "reward").tolist(), report.terminated) == (steps, 3)


def sample_batches(kind, agents):
    from ray.rllib.policy.sample_batch import SampleBatch

    for span in spans():
        steps = np.array(span)
        columns = {"obs": values(kind, steps), "new_obs": values(kind, steps + 1), "rewards": steps * 1.0}
        columns |= {"actions": values(kind, steps + 100), "eps_id": np.full(len(steps), span[0])}
        batch = SampleBatch(columns | {"terminateds": steps == span[-1], "truncateds": steps < 0})
        yield batch.as_multi_agent() if agents else batch


@pytest.mark.parametrize("agents", [False, True])
@pytest.mark.parametrize("packed", [[], ["obs", "new_obs", "actions"]])
@pytest.mark.parametrize("kind", SPACES)
def test_the_json_writer(imported, tmp_path, kind, packed, agents):
    from ray.rllib.offline import JsonWriter

    writer = JsonWriter(str(tmp_path), compress_columns=packed)
    for batch in sample_batches(kind, agents):
        writer.write(batch)
    writer.cur_file.close()
    assert_the_steps(imported, tmp_path, kind)


@pytest.fixture(scope="module")
def cluster():
    with ray_cluster():
        yield


@pytest.mark.parametrize(
    ("format", "kind", "agents"),
    # Ray 2.61 never finishes writing a Tuple action as JSON.
    [*itertools.product(["json", "parquet"], ["box"], [False, True]), ("parquet", "tuple", False)],
)
def test_the_dataset_writer(imported, cluster, tmp_path, format, kind, agents):
    from ray.rllib.algorithms import AlgorithmConfig
    from ray.rllib.offline import DatasetWriter, IOContext

    config = AlgorithmConfig()
    config.output_config = {"format": format, "path": str(tmp_path), "max_num_samples_per_file": 3}
    writer = DatasetWriter(IOContext(config=config), compress_columns=["obs", "new_obs"])
    for batch in sample_batches(kind, agents):
        writer.write(batch)
    assert_the_steps(imported, tmp_path, kind)


def episodes(kind):
    from ray.rllib.env.single_agent_episode import SingleAgentEpisode

    return [
        SingleAgentEpisode(
            observations=[SPACES[kind](step) for step in [*span, span.stop]],
            actions=[SPACES[kind](step + 100) for step in span],
            rewards=[float(step) for step in span],
            terminated=True,
            len_lookback_buffer=0,
        )
        for span in spans()
    ]


@pytest.mark.parametrize("kind", SPACES)
def test_episodes_that_were_turned_into_arrays(imported, saved, kind):
    import msgpack
    import msgpack_numpy

    states = [episode.to_numpy().get_state() for episode in episodes(kind)]
    items = [msgpack.packb(state, default=msgpack_numpy.encode) for state in states]
    assert_the_steps(imported, saved("episodes.parquet", parquet({"item": items})), kind)


@pytest.mark.parametrize("form", ["episodes", "rows", "packed rows"])
@pytest.mark.parametrize("kind", ["box", "tuple", "dict"])
def test_the_recording_env_runner(imported, cluster, tmp_path, kind, form):
    from ray.rllib.algorithms import PPOConfig
    from ray.rllib.env.single_agent_env_runner import SingleAgentEnvRunner
    from ray.rllib.offline.offline_env_runner import OfflineSingleAgentEnvRunner

    config = PPOConfig().environment("CartPole-v1")
    config.offline_data(
        output=str(tmp_path),
        output_write_episodes=form == "episodes",
        output_compress_columns=["obs", "actions"] if form == "packed rows" else [],
        output_max_rows_per_file=len(LENGTHS) if form == "episodes" else sum(LENGTHS),
    )
    with pytest.MonkeyPatch.context() as patch:  # the runner writes what it has sampled
        patch.setattr(SingleAgentEnvRunner, "sample", lambda *_, **__: episodes(kind))
        OfflineSingleAgentEnvRunner(config=config, worker_index=1).sample()
    assert_the_steps(imported, tmp_path, kind)
