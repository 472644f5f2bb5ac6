"""Behaviour cloning from observations that RLlib's default encoder refuses."""

from collections.abc import Iterator, Mapping
from typing import Any

import gymnasium
import numpy as np
import torch
from gymnasium import spaces
from ray.rllib.algorithms.bc.bc_catalog import BCCatalog
from ray.rllib.algorithms.bc.torch.default_bc_torch_rl_module import DefaultBCTorchRLModule
from ray.rllib.core.columns import Columns
from torch import nn

from rollstore import ConfigError
from rollstore_contrib.trainers._transitions import ARRAY_SPACES

_CHANNELS, _GRID = 32, 4  # of the features that an image becomes


class NestedBCModule(DefaultBCTorchRLModule):  # type: ignore[misc]
    """The `module_class` for cloning from a `Dict`, a `Tuple` or a discrete space.

    It joins the parts into one vector for RLlib's usual network. That happens inside the module, so a
    restored one acts on the environment's own observations.
    """

    __module__ = "rollstore_contrib.trainers.rllib"  # checkpoints hold this name

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs | {"catalog_class": _VectorCatalog})

    def setup(self) -> None:
        super().setup()
        self._parts = nn.ModuleList(_Part(*leaf) for leaf in _leaves(self.observation_space))

    def _forward(self, batch: Any, **kwargs: Any) -> Any:
        vector = torch.cat([part(batch[Columns.OBS]) for part in self._parts], -1)
        return super()._forward({**batch, Columns.OBS: vector}, **kwargs)


def has_default_encoder(space: gymnasium.Space[Any]) -> bool:
    return isinstance(space, spaces.Box) and len(space.shape) in (1, 3)


class _VectorCatalog(BCCatalog):  # type: ignore[misc]
    def __init__(self, observation_space: Any, action_space: Any, model_config_dict: Any) -> None:
        width = sum(_width(space) for _, space in _leaves(observation_space))
        super().__init__(spaces.Box(-np.inf, np.inf, (width,)), action_space, model_config_dict)


class _Part(nn.Module):  # type: ignore[misc]
    """One array of an observation as a vector. The axes of batch and time stay."""

    def __init__(self, path: tuple[Any, ...], space: Any) -> None:
        super().__init__()
        self._path, self._space = path, space
        if _is_image(space):
            self._channels_last = space.shape[-1] <= space.shape[0]
            self._network = nn.Sequential(
                nn.Conv2d(space.shape[-1 if self._channels_last else 0], 16, 5, stride=2, padding=2),
                nn.ReLU(),
                nn.Conv2d(16, _CHANNELS, 3, stride=2, padding=1),
                nn.ReLU(),
                nn.AdaptiveAvgPool2d(_GRID),
            )

    def forward(self, values: Any) -> Any:
        for key in self._path:
            values = values[str(key) if isinstance(values, Mapping) else key]
        space = self._space
        outer = values.shape[: values.ndim - len(space.shape)]
        values = values.reshape(-1, *space.shape)
        if _is_image(space):
            values = self._network((values.movedim(-1, 1) if self._channels_last else values) / 255)
        elif isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
            counts = np.ravel(space.n if isinstance(space, spaces.Discrete) else space.nvec).tolist()
            choices = zip(values.reshape(len(values), -1).T, np.ravel(space.start), counts, strict=True)
            values = torch.cat([nn.functional.one_hot(v.long() - int(low), n) for v, low, n in choices], -1)
        return values.reshape(*outer, -1).float()


def _leaves(space: Any, path: tuple[Any, ...] = ()) -> Iterator[tuple[tuple[Any, ...], Any]]:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        for key, part in space.items() if isinstance(space, spaces.Dict) else enumerate(space):
            yield from _leaves(part, (*path, key))
    elif isinstance(space, ARRAY_SPACES):
        yield path, space
    else:
        raise ConfigError(f"{'.'.join(map(str, ('obs', *path)))} is {space}, which has no fixed size")


def _is_image(space: Any) -> bool:
    return isinstance(space, spaces.Box) and len(space.shape) == 3 and space.dtype == np.uint8


def _width(space: Any) -> int:
    return _CHANNELS * _GRID**2 if _is_image(space) else spaces.flatdim(space)
