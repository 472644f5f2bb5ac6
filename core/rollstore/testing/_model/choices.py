"""Random settings and arguments. They come from small sets, so that they often meet and tie."""

from random import Random
from typing import Any, NamedTuple

import numpy as np

from rollstore.strategies import Fifo, HighestPriority, LeastUsed, Lifo, Prioritized, Uniform
from rollstore.testing._model.buffer import Key, Write
from rollstore.testing._model.reads import Freshest, Read
from rollstore.testing._model.writes import must_deadlock
from rollstore.units import Episodes, Groups, NStep, Slices

# Each is a thousand times the last, so that no number of shorter spans in an example adds up to the next.
MOMENT, DELAY, GROUP_TIMEOUT, LEASE_SECONDS, FOR_EVER = 1.0, 1e3, 1e6, 1e9, 1e12

_VALUES: dict[str, list[Any]] = {
    "capacity": [4, 6, 10, 16],
    "max_bytes": [200, 500],
    "max_groups": [2, 5],
    "on_full": ["evict", "evict", "error"],
    "evict": ["lowest_priority"],
    "subscriptions": [["default", "audit"], ["default", "audit"], ["audit"]],
    "keep_consumed": [True],
    "fields": [{"label": "uint8"}, {"label": "int16", "obs.position": "float16[2]", "obs.tokens": "int8[*]"}],
    "required_fields": [["label"]],
    "max_deliveries": [1, 2],
    "group_timeout": [GROUP_TIMEOUT],
    "min_writers": [2],
    "min_size": [2, 5],
    "samples_per_insert": [0.5, 1.0, 2.0],
    "sample_tolerance": [0.0, 6.0],
    "max_uses": [1, 2, 4],
}
_PRIORITIES = [0.0, 0.5, 1.0, 1.0, 2.0, 3.5, 8.0]
_STRATEGIES = [
    *(Fifo(), Fifo(), Lifo(), Uniform(), Uniform(), Freshest()),
    *(Prioritized(), Prioritized(alpha=1, beta=1, eps=0.5)),
    *(HighestPriority(), HighestPriority(decay=0.5), LeastUsed(), LeastUsed(ties="newest")),
]
_WRITE_KEYS: list[Key] = [7, "7", "k"]
_WINDOWS = [NStep(1, 0.5), NStep(2, 1), NStep(3, 0.5), Slices(1), Slices(2), Slices(3)]


class Focus(NamedTuple):
    """What happens often in an example. All else still happens now and then."""

    settings: str
    leases: float
    groups: float
    episodes: float


QUEUE = Focus("capacity subscriptions keep_consumed max_deliveries fields required_fields", 0.85, 0.05, 0.05)
REPLAY = Focus("capacity max_bytes on_full evict min_size samples_per_insert max_uses", 0.2, 0.1, 0.1)
GROUPS = Focus(
    "capacity max_groups on_full evict group_timeout max_deliveries subscriptions", 0.7, 0.85, 0.05
)
EPISODES = Focus("capacity on_full keep_consumed", 0.25, 0.05, 0.9)


def settings(rng: Random, focus: Focus) -> dict[str, Any]:
    while True:
        chosen = {
            name: rng.choice(values)
            for name, values in _VALUES.items()
            if rng.random() < (0.5 if name in focus.settings.split() else 0.1)
        }
        if not must_deadlock(chosen):
            return chosen


def changes(rng: Random, focus: Focus) -> dict[str, Any]:
    names = rng.sample([*_VALUES, *focus.settings.split()], 2)
    return {name: rng.choice([None, *_VALUES[name]]) for name in names}


def priorities(rng: Random, count: int) -> list[float]:
    return [-1.0 if rng.random() < 0.01 else rng.choice(_PRIORITIES) for _ in range(count)]


def _step(rng: Random, flat: bool) -> dict[str, Any]:
    obs = np.array([rng.random(), rng.random()], np.float32)
    step = {
        "obs": obs if flat else {"position": obs, "tokens": np.arange(rng.randrange(5), dtype=np.int32)},
        "reward": np.float32(rng.randrange(-4, 5)),
        "next_obs": obs + 1,
        "terminated": np.bool_(rng.random() < 0.2),
        "truncated": np.bool_(rng.random() < 0.15),
    }
    return step | ({"label": np.int8(rng.randrange(-5, 100))} if rng.random() < 0.9 else {})


def write(rng: Random, focus: Focus, flat: bool) -> Write:
    count = rng.choice([1, 1, 1, 2, 2, 3, 5])

    def each(chance: float, values: list[Any]) -> list[Any]:
        if rng.random() >= chance:
            return [None] * count
        return (
            [rng.choice(values)] * count if rng.random() < 0.5 else rng.choices([*values * 3, None], k=count)
        )

    groups: list[Key] = each(focus.groups, ["a", "1", 1])
    usual_size = 3 if groups[0] == "a" else 2
    return Write(
        [_step(rng, flat) for _ in range(count)],
        priorities(rng, count) if rng.random() < 0.5 else None,
        each(0.6, [0, 1, 2, 3, 4]),
        groups,
        rng.choice([None, None, 1, *[usual_size] * 5]) if any(groups) else None,
        each(focus.episodes, [0, "0"]),
        rng.choice(_WRITE_KEYS) if rng.random() < 0.1 else None,
    )


def read(rng: Random, focus: Focus, leasing: bool) -> Read:
    if not leasing and rng.random() < 0.15:  # the commonest read has a path of its own
        return Read(rng.choice([1, 3]), Uniform(), None, None)
    unit: Any = None
    if rng.random() < focus.groups:
        unit = Groups()
    elif rng.random() < focus.episodes:
        unit = Episodes() if rng.random() < (0.95 if leasing else 0.25) else rng.choice(_WINDOWS)
    return Read(
        rng.choice([1, 1, 1, 2, 2, 3, 5]),
        Fifo() if leasing and rng.random() < 0.3 else rng.choice(_STRATEGIES),
        unit,
        rng.randrange(4) if rng.random() < 0.25 else None,
    )
