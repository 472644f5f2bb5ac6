"""An offline algorithm's config from plain data, in which RLlib itself takes no classes and no spaces."""

import difflib
import os
import pkgutil
import re
from collections.abc import Mapping
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from ray.rllib.algorithms.bc import BCConfig
from ray.rllib.core.rl_module import RLModuleSpec
from ray.tune.registry import get_trainable_cls

import rollstore
from rollstore import ConfigError
from rollstore_contrib.trainers._rllib_nested import NestedBCModule, has_default_encoder
from rollstore_contrib.trainers._rllib_offline import RollstoreOfflineData

_SPACES = ("observation_space", "action_space")
_SPACE_KINDS = ("Box", "Discrete", "MultiBinary", "MultiDiscrete", "Dict", "Tuple")
_RENAMED = {"input": "input_", "lambda": "lambda_", "framework": "framework_str"}
_NOT_ATTRIBUTES = ("callbacks", "model_config", "rl_module_spec", "train_batch_size_per_learner")
_TEXT = ("input_", "input_read_method_kwargs", "env", "env_config")
# YAML 1.1 takes 1e-3 for text, and an environment variable is always text.
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")
_TRUTH = {"true": True, "false": False}


def offline_config(source: str | os.PathLike[str] | Mapping[str, Any]) -> Any:
    """RLlib's `AlgorithmConfig` for training on a buffer, from a YAML, TOML or JSON file, or from a mapping.

    The keys are RLlib's settings, and `algorithm`, which defaults to "BC". Classes go by their dotted names.
    The spaces are those of `env`, unless they are given, as in `{"Discrete": {"n": 2}}`.
    """
    given = source if isinstance(source, Mapping) else rollstore.load_config(source)
    settings = {_RENAMED.get(key, key): value for key, value in given.items()}
    settings = {key: value if key in _TEXT else _resolved(key, value) for key, value in settings.items()}
    config = _default_config(settings.pop("algorithm", "BC"))
    _check_keys(settings, config)
    if not settings.get("input_"):
        raise ConfigError("input_ must name the buffer to train on")
    settings |= _spaces_of(settings)
    module = settings.pop("rl_module_spec", None) or {}
    nested = isinstance(config, BCConfig) and not has_default_encoder(settings["observation_space"])
    if module or nested:
        try:
            spec = RLModuleSpec(**({"module_class": NestedBCModule} if nested else {}) | module)
        except TypeError as error:
            raise ConfigError(f"rl_module_spec must hold the arguments of RLModuleSpec: {error}") from error
        config.rl_module(rl_module_spec=spec)
    if model := settings.pop("model_config", None):
        config.rl_module(model_config=model)
    defaults = {"offline_data_class": RollstoreOfflineData, "dataset_num_iters_per_learner": 1}
    return config.update_from_dict(defaults | settings)


def _default_config(algorithm: Any) -> Any:
    offline = ("BC", "MARWIL", "CQL", "IQL")
    if str(algorithm).upper() not in offline:
        raise ConfigError(f"algorithm must be one of {', '.join(offline)}, got {algorithm!r}")
    return get_trainable_cls(algorithm.upper()).get_default_config()


def _check_keys(settings: Mapping[str, Any], config: Any) -> None:
    """RLlib would take any key and any value without a word."""
    known = [*(name for name in vars(config) if not name.startswith("_")), *_NOT_ATTRIBUTES, "algorithm"]
    for key, value in settings.items():
        if key not in known and key not in vars(config):
            close = difflib.get_close_matches(str(key), known, 1)
            hint = f": did you mean {close[0]!r}?" if close else ""
            raise ConfigError(f"{type(config).__name__} has no setting {key!r}{hint}")
        if isinstance(value, str) and value != "auto":
            default = getattr(config, key, None)
            if isinstance(default, int | float):
                wanted = "true or false" if isinstance(default, bool) else "a number"
                raise ConfigError(f"{key} must be {wanted}, got {value!r}")


def _resolved(key: Any, value: Any) -> Any:
    if isinstance(value, Mapping):
        return {name: _resolved(name, part) for name, part in value.items()}
    if isinstance(value, list):
        return [_resolved(key, item) for item in value]
    if isinstance(value, str) and str(key).endswith("_class"):
        try:
            return pkgutil.resolve_name(value)
        except (ImportError, AttributeError, ValueError) as error:
            raise ConfigError(f"{key}: cannot import {value!r}: {error}") from error
    if isinstance(value, str) and _NUMBER.fullmatch(value):
        return int(number) if (number := float(value)).is_integer() else number
    return _TRUTH.get(value.lower(), value) if isinstance(value, str) else value


def _spaces_of(settings: Mapping[str, Any]) -> dict[str, Any]:
    found = {name: _space(settings[name], name) for name in _SPACES if settings.get(name) is not None}
    if len(found) == len(_SPACES):
        return found
    if not settings.get("env"):
        raise ConfigError("give env, or both observation_space and action_space")
    try:
        with gymnasium.make(settings["env"], **settings.get("env_config") or {}) as env:
            return {name: getattr(env, name) for name in _SPACES} | found
    except gymnasium.error.Error as error:
        raise ConfigError(f"env: {error} Or give observation_space and action_space.") from error


def _space(plain: Any, where: str) -> Any:
    if isinstance(plain, gymnasium.Space):
        return plain
    if not isinstance(plain, Mapping) or len(plain) != 1 or (kind := next(iter(plain))) not in _SPACE_KINDS:
        raise ConfigError(
            f"{where} must be one of {', '.join(_SPACE_KINDS)} with its arguments, "
            f"as in {{Discrete: {{n: 2}}}}, got {plain!r}"
        )
    arguments = plain[kind]
    try:
        if kind == "Dict":
            return spaces.Dict({key: _space(part, f"{where}.{key}") for key, part in arguments.items()})
        if kind == "Tuple":
            return spaces.Tuple(_space(part, f"{where}[{i}]") for i, part in enumerate(arguments))
        if kind == "Box":
            arguments = {"low": -np.inf, "high": np.inf} | arguments
            arguments |= {name: _bound(arguments[name], arguments.get("dtype")) for name in ("low", "high")}
        return getattr(spaces, kind)(**arguments)
    except ConfigError:
        raise
    except (AssertionError, AttributeError, TypeError, ValueError) as error:
        raise ConfigError(f"{where}: {arguments!r} makes no {kind}: {error}") from error


def _bound(value: Any, dtype: Any) -> Any:
    return np.array(value, dtype or np.float32) if isinstance(value, list) else float(value)
