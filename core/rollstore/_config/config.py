"""All that `open` needs to know, from a URL, keywords or a mapping."""

import dataclasses
import os
import re
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal

import msgspec

from rollstore._base.errors import ConfigError
from rollstore._base.from_text import choice_for, from_text
from rollstore._base.logs import logger
from rollstore._base.names import unknown
from rollstore._base.secrets import redact
from rollstore._config.files import CONFIG_SUFFIXES, is_json_config, load_config
from rollstore._config.settings import STORED, checked, convert
from rollstore._config.variables import given_in, plain, refuse_unresolved
from rollstore._format.settings import Count
from rollstore._records import tensors
from rollstore._records.values import Limits

_TYPE_OF_SUFFIX = {".db": "sqlite", ".sqlite": "sqlite", ".sqlite3": "sqlite", ".duckdb": "duckdb"}
_TYPE_OF_SCHEME = {"postgres": "postgresql", "rediss": "redis", "mariadb": "mysql"}
_BUILT_IN_TYPES = ("queue", "sqlite", "duckdb", "postgresql", "mysql", "redis", "jsonl")
_SCHEME = re.compile(r"[\w+.-]+")
_Natural = Annotated[int, msgspec.Meta(ge=0)]
_HANDLE_SETTINGS: dict[str, Any] = {
    "storage_type": str | None,
    "path": str | None,
    "name": str,
    "create": bool,
    "options": dict[str, Any],
    "label": Annotated[str, msgspec.Meta(min_length=1, max_length=200)] | None,
    "seed": _Natural | None,
    "hooks": tuple[Any, ...],
    "cache_bytes": _Natural,
    "device": str | None,
    "wrap_in_ray": bool,
    "ray_namespace": str | None,
    "shards": Count,
}


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class StorageConfig:
    """The checked settings of one handle; docs/configuration.md says what each means.

    The settings from `capacity` to `max_lease_seconds` are stored with the buffer. None inherits the stored
    value, which for a new buffer is the default.
    """

    storage_type: str | None = None
    path: str | None = None
    name: str = "default"
    create: bool = True
    options: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    capacity: int | None = None
    max_bytes: int | None = None
    max_groups: int | None = None
    on_full: Literal["block", "evict", "error"] | None = None
    evict: Literal["oldest", "lowest_priority"] | None = None
    subscriptions: Sequence[str] | None = None
    keep_consumed: bool | None = None
    fields: Mapping[str, str] | None = None
    required_fields: Sequence[str] | None = None
    lease_seconds: float | None = None
    max_deliveries: int | None = None
    group_timeout: float | None = None
    min_writers: int | None = None
    min_size: int | None = None
    samples_per_insert: float | None = None
    sample_tolerance: float | None = None
    max_uses: int | None = None
    wait_for: Mapping[str, Sequence[str]] | None = None
    indexed: Sequence[str] | None = None
    min_group_size: int | None = None
    frames: Mapping[str, int | None] | None = None
    compress: Literal["lz4", "zstd"] | None = None
    max_lease_seconds: float | None = None

    label: str | None = None
    seed: int | None = None
    hooks: Sequence[Any] = ()
    cache_bytes: int = 1 << 30
    limits: Mapping[str, int] = dataclasses.field(default_factory=dict)
    device: Any = None
    wrap_in_ray: bool = False
    ray_namespace: str | None = None
    shards: int = 1

    def __post_init__(self) -> None:
        values = checked(stored_settings(self))
        for name, expected in _HANDLE_SETTINGS.items():
            value = getattr(self, name)
            value = os.fspath(value) if isinstance(value, os.PathLike) else value
            value = str(value) if type(value).__module__ == "torch" else value  # a torch.device
            values[name] = convert(name, value, expected)
        if values["storage_type"]:
            values["storage_type"] = choice_for(values["storage_type"], _BUILT_IN_TYPES)
        if isinstance(limits := plain(self.limits), Mapping):
            values["limits"] = {name: from_text(str(name), value, int) for name, value in limits.items()}
        for name, value in values.items():
            object.__setattr__(self, name, value)
        limits_of(self)
        for name, text in (("name", self.name), ("label", self.label or "")):
            if text.encode(errors="replace").decode() != text:
                raise ConfigError(f"{name} cannot be {text!r}: it has a lone surrogate")
        if self.shards > 1 and not self.wrap_in_ray:
            raise ConfigError(f"shards={self.shards} needs wrap_in_ray=True")
        if self.device is not None and self.compress:
            raise ConfigError("device and compress exclude each other: use frames to save room on a device")

    def __repr__(self) -> str:
        default = StorageConfig()
        values = {name: getattr(self, name) for name in _NAMES}
        shown = (f"{name}={redact(v)!r}" for name, v in values.items() if v != getattr(default, name))
        return f"StorageConfig({', '.join(shown)})"


_NAMES = [field.name for field in dataclasses.fields(StorageConfig)]
Target = str | os.PathLike[str] | Mapping[str, Any] | StorageConfig


def stored_settings(config: StorageConfig) -> dict[str, Any]:
    """The stored settings that the config gives a value for."""
    return {name: value for name in STORED if (value := getattr(config, name)) is not None}


def limits_of(config: StorageConfig) -> Limits:
    limits: Limits = convert("limits", config.limits, Limits)
    return limits


def device_of(config: StorageConfig, served: bool = False) -> tensors.Device:
    """None unless the config names one. Only then is PyTorch imported."""
    if config.device is None:
        return None
    if config.storage_type != "queue" or config.wrap_in_ray or served:
        raise ConfigError(
            "only a queue:// buffer in this process can live on a device. To read any other buffer onto "
            "one, use rollstore_contrib.trainers.torch.prefetch"
        )
    return tensors.device_named(config.device, "the setting device")


def make_config(target: Target | None, settings: Mapping[str, Any]) -> StorageConfig:
    """The config that `open(target, **settings)` means, with `storage_type` and `path` filled in."""
    if isinstance(target, os.PathLike):
        target = os.fspath(target)
    if isinstance(target, StorageConfig):
        given = {name: getattr(target, name) for name in _NAMES}
    elif isinstance(target, Mapping):
        given = given_in(target, settings)
    elif isinstance(target, str) and _is_config_file(target, settings):
        given = load_config(target)
    elif target is None or isinstance(target, str):
        given = {} if target is None else {"path": target}
    else:
        raise ConfigError(
            f"the target must be a URL, path, mapping or StorageConfig, got {type(target).__name__}"
        )
    given |= settings
    for name in given:
        if name not in _NAMES:
            raise ConfigError(unknown("setting", name, _NAMES))
    config = StorageConfig(**{name: value for name, value in given.items() if value is not None})
    if not isinstance(target, StorageConfig):
        _check_for_slips(given, config)
    storage_type = config.storage_type or _storage_type(config.path)
    return dataclasses.replace(config, storage_type=storage_type, path=config.path or "")


def _check_for_slips(given: Mapping[str, Any], config: StorageConfig) -> None:
    for name, value in given.items():
        if config.create and name != "hooks":  # a hook's arguments may be templates
            refuse_unresolved(name, value)
    if "path" in given and config.path is None and not (config.storage_type or config.wrap_in_ray):
        logger.warning(
            "The path is None, so this is a new buffer in memory: no other handle sees it, and nothing is "
            "saved. If that is what you want, open 'queue://'"
        )


def _is_config_file(path: str, settings: Mapping[str, Any]) -> bool:
    if path.lower().endswith(".json"):
        return not settings.get("storage_type") and is_json_config(path, _NAMES, STORED)
    return path.lower().endswith(CONFIG_SUFFIXES)


def _storage_type(path: str | None) -> str:
    if path is None:
        return "queue"
    scheme, separator, _ = path.partition("://")
    suffix = os.path.splitext(path)[1].lower()
    if suffix in (".jsonl", ".json") and scheme not in _TYPE_OF_SUFFIX.values():
        return "jsonl"
    if separator and _SCHEME.fullmatch(scheme):
        scheme = scheme.partition("+")[0].lower()
        return _TYPE_OF_SCHEME.get(scheme, scheme)
    if suffix in _TYPE_OF_SUFFIX:
        return _TYPE_OF_SUFFIX[suffix]
    raise ConfigError(
        f"path {redact(path)!r} does not tell the storage: use a URL such as sqlite:///replay.db or "
        "queue://, a file that ends in .db, .duckdb or .jsonl, or set storage_type"
    )
