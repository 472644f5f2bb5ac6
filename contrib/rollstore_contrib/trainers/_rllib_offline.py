"""RLlib's offline algorithms on a buffer."""

import functools
from typing import Any

from ray.rllib.algorithms.bc import BCConfig
from ray.rllib.env import INPUT_ENV_SINGLE_SPACES, INPUT_ENV_SPACES
from ray.rllib.offline.offline_data import OfflineData

from rollstore import ConfigError
from rollstore_contrib.trainers._buffers import existing, is_reader, reader_of
from rollstore_contrib.trainers._datasource import dataset_of
from rollstore_contrib.trainers._rllib_layout import Layout
from rollstore_contrib.trainers._rllib_nested import NestedBCModule


class RollstoreOfflineData(OfflineData):  # type: ignore[misc]
    """The `offline_data_class` that makes `input_` a buffer's URL, path or config file, or a list of them.

    `input_read_method_kwargs` are further settings for `rollstore.open`, such as `name`. Their key `reader`
    is a function that makes a `Reader` from each buffer, or any `Reader`, for which `input_` is just a label.
    RLlib gets shuffled transitions or, with `input_read_episodes=True`, whole episodes.
    """

    __module__ = "rollstore_contrib.trainers.rllib"  # checkpoints hold this name

    def __init__(self, config: Any) -> None:
        for name in ("input_read_sample_batches", "input_read_schema", "input_filesystem", "is_multi_agent"):
            if getattr(config, name):
                raise ConfigError(f"{name} does not apply to input from a buffer: leave it out")
        # RLlib insists on reading something itself, and would mangle a URL as a path.
        stand_in = config.copy(copy_frozen=False)
        stand_in.input_, stand_in.input_read_method, stand_in.input_read_method_kwargs = [], "from_items", {}
        stand_in.materialize_data = False
        super().__init__(stand_in)
        self.config, self.materialize_data = config, config.materialize_data
        self.data = self._read(config.observation_space, config.action_space)

    @property
    def default_map_batches_kwargs(self) -> dict[str, Any]:
        # By default RLlib's two mapping actors reserve a CPU each, and on a small cluster then wait for ever
        # for a read task that gets none. They are few, and so are the read tasks, so neither reserves any.
        return {**super().default_map_batches_kwargs, "num_cpus": 0}

    def sample(self, *args: Any, **kwargs: Any) -> Any:
        if not self.data_is_mapped:
            # Only now are the spaces known for sure, if they come from the evaluation environment.
            data = self._read(*self.spaces.get(INPUT_ENV_SINGLE_SPACES, self.spaces[INPUT_ENV_SPACES]))
            self.data = data.materialize() if self.materialize_data else data
        return super().sample(*args, **kwargs)

    def _read(self, observation_space: Any, action_space: Any) -> Any:
        config = self.config
        module_class = getattr(config.rl_module_spec, "module_class", None)
        layout = Layout(
            observation_space,
            action_space,
            scale_actions=config.normalize_actions and not config.actions_in_input_normalized,
            pairs_suffice=isinstance(config, BCConfig) and not config.input_read_episodes,
            tuples_as_dicts=module_class is not None and issubclass(module_class, NestedBCModule),
        )
        part = layout.episodes if config.input_read_episodes else functools.partial(layout.rows, config.seed)
        settings = dict(config.input_read_method_kwargs)
        wanted = settings.pop("reader", None)
        # RLlib trains offline only if `input_` is text, so a reader cannot stand there.
        targets = config.input_ if isinstance(config.input_, list) else [config.input_]
        datasets = []
        for target in [wanted] if is_reader(wanted) else targets:
            with existing(target, **settings) as buffer:
                reader = reader_of(buffer, wanted)
                # Here, because in a task the error would come late and wrapped in Ray's own.
                if (first := next(iter(reader.scan(1)), None)) is None:
                    raise ConfigError(f"{reader!r} is empty, so there is nothing to train on")
                layout.columns(first)
                datasets.append(dataset_of(reader, [part], num_cpus=0))
        return datasets[0].union(*datasets[1:]) if datasets[1:] else datasets[0]
