"""Random settings and arguments. They come from small sets, so that they often meet and tie."""

from random import Random
from typing import Any, NamedTuple

import numpy as np

from rollstore.strategies import Fifo, HighestPriority, LeastUsed, Lifo, Near, Prioritized, Sorted, Uniform
from rollstore.testing._model.buffer import Key, Write, size_of
from rollstore.testing._model.narrowing import Narrowing
from rollstore.testing._model.reads import Freshest, Read
from rollstore.testing._model.writes import are_refused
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
    "wait_for": [
        {"default": ["score"]},
        {"audit": ["score", "label"]},
        {"default": ["score"], "audit": ["label"]},
    ],
    "indexed": [["score", "task"], ["score", "task", "reward", "terminated", "obs.tokens", "image"]],
}
_FRAMINGS: dict[str, list[Any]] = {
    "frames": [None, {"image": None}, {"image": 0, "mask": None, "obs": 0}],
    "compress": [None, "lz4", "zstd"],
}
_CONDITIONS: dict[str, list[Any]] = {
    "_version": [{">=": 2}, {"!=": 1}, [0, 1, 2]],
    "_priority": [1, {">": 0.5}, {"<=": 2}],
    "score": [0.1, {"<=": 0.1}, {">": 0.1}, {"!=": 0.7}, [0.1, 2]],
    "task": ["math", {"!=": "math"}, ["code", "math"], "chess"],
    "reward": [{">=": -2, "<": 3}, {">": 0}],
    "terminated": [False],
    "obs.tokens": [{"<": 3}, [0, 4]],
    "image": [{">": 16_384}],
}
_FIELDS = ["obs", "obs.tokens", "reward", "next_obs", "truncated", "label", "score", "task", "image"]
_HEAVY_LENGTHS = [16_384, 17_000]
_PRIORITIES = [0.0, 0.5, 1.0, 1.0, 2.0, 3.5, 8.0]
_STRATEGIES = [
    *(Fifo(), Fifo(), Lifo(), Uniform(), Uniform(), Freshest()),
    *(Prioritized(), Prioritized(alpha=1, beta=1, eps=0.5)),
    *(HighestPriority(), HighestPriority(decay=0.5), LeastUsed(), LeastUsed(ties="newest")),
]
_CURRICULA = [
    *(Sorted("reward"), Sorted("score", descending=True), Sorted("obs.tokens")),
    *(
        Near("reward", 1),
        Near("score", 0.5),
        Near("reward", -1, temperature=2),
        Near("score", 2, temperature=1),
    ),
]
_BUDGETS = [{"obs.tokens": 5}, {"reward": 4}, {"reward": 7}, {"reward": 9, "score": 2}]
_WRITE_KEYS: list[Key] = [7, "7", "k"]
_WINDOWS = [NStep(1, 0.5), NStep(2, 1), NStep(3, 0.5), Slices(1), Slices(2), Slices(3)]


class Focus(NamedTuple):
    """What happens often in an example. All else still happens now and then."""

    settings: str
    leases: float
    groups: float
    episodes: float
    changes: float = 0.1  # updates, marks and reads that choose
    rollouts: float = 0  # attempts, reserved room, budgets and curricula, which no other focus has


QUEUE = Focus("capacity subscriptions keep_consumed max_deliveries fields required_fields", 0.85, 0.05, 0.05)
REPLAY = Focus("capacity max_bytes on_full evict min_size samples_per_insert max_uses", 0.2, 0.1, 0.1)
GROUPS = Focus(
    "capacity max_groups on_full evict group_timeout max_deliveries subscriptions", 0.7, 0.85, 0.05
)
EPISODES = Focus("capacity on_full keep_consumed", 0.25, 0.05, 0.9)
CHANGES = Focus("capacity on_full subscriptions max_deliveries wait_for indexed indexed", 0.7, 0.3, 0.15, 1)
ROLLOUTS = Focus(
    "capacity capacity on_full subscriptions group_timeout group_timeout", 0.8, 0.7, 0.05, 0.7, 1
)


class Shape(NamedTuple):
    """What the records of an example look like."""

    flat: bool
    heavy: bool  # whether some have an array that is stored in a chunk of its own


class Shown(list[dict[str, Any]]):
    """Records, with just what the rules depend on."""

    def __repr__(self) -> str:
        def show(data: dict[str, Any]) -> str:
            flags = [name for name in ("terminated", "truncated", "image", "mask") if np.any(data.get(name))]
            values = [
                f"{name}={data[name]!s}" for name in ("reward", "label", "score", "task") if name in data
            ]
            return " ".join([f"{size_of(data)} B", *flags, *values])

        return f"<{', '.join(map(show, self))}>"


def _scaled(chosen: dict[str, Any], shape: Shape) -> dict[str, Any]:
    return chosen | (
        {"max_bytes": chosen["max_bytes"] * 300} if shape.heavy and chosen.get("max_bytes") else {}
    )


def _framing(rng: Random, shape: Shape, odds: float) -> dict[str, Any]:
    """These settings change no result. They leave `rng` as it is, so a seed plays the same calls anyway."""
    own = Random(hash(rng.getstate()[1]))
    if not shape.heavy or own.random() >= odds:
        return {}
    return {name: own.choice(values) for name, values in _FRAMINGS.items()}


def settings(rng: Random, focus: Focus, shape: Shape) -> dict[str, Any]:
    while True:
        chosen = {
            name: rng.choice(values)
            for name, values in _VALUES.items()
            if rng.random() < [0.1, 0.5, 0.85][focus.settings.split().count(name)]
        }
        if focus.rollouts:
            chosen |= {"indexed": _VALUES["indexed"][-1]} | rng.choice([{}, {"min_group_size": 2}])
            chosen |= rng.choice([{}, {"wait_for": {"default": ["label", "score"]}}])
        if not are_refused(chosen):
            return _scaled(chosen, shape) | {k: v for k, v in _framing(rng, shape, 0.5).items() if v}


def changes(rng: Random, focus: Focus, shape: Shape) -> dict[str, Any]:
    names = rng.sample([*_VALUES, *focus.settings.split()], 2)
    chosen = {name: rng.choice([None, *_VALUES[name]]) for name in names}
    return _scaled(chosen, shape) | _framing(rng, shape, 0.3)


def priorities(rng: Random, count: int) -> list[float]:
    return [-1.0 if rng.random() < 0.01 else rng.choice(_PRIORITIES) for _ in range(count)]


def _values(rng: Random, shape: Shape) -> dict[str, Any]:
    """One for each field."""
    obs = np.array([rng.random(), rng.random()], np.float32)
    heavy = np.full(rng.choice(_HEAVY_LENGTHS) if shape.heavy else 3, rng.randint(1, 255), np.uint8)
    return {
        "obs": obs
        if shape.flat
        else {"position": obs, "tokens": np.arange(rng.randrange(5), dtype=np.int32)},
        "reward": np.float32(rng.randrange(-4, 5)),
        "next_obs": obs + 1,
        "terminated": np.bool_(rng.random() < 0.2),
        "truncated": np.bool_(rng.random() < 0.15),
        "label": np.int8(rng.randrange(-5, 100)),
        "score": rng.choice([*np.array([0.1, 0.1, 0.7, 2, 2, np.nan], np.float32), None]),
        "task": rng.choice(["math", "math", "code"]),
        "image": heavy,
        "mask": heavy,
    }


def _step(rng: Random, focus: Focus, shape: Shape) -> dict[str, Any]:
    # Most examples keep to a few layouts, which a buffer in memory stores in a way of its own.
    odds = {
        "label": 0.9,
        "score": 0.5 * focus.changes,
        "task": 0.9 * focus.changes,
        "image": 0.6 * shape.heavy,
        "mask": 0,
    }
    return {name: value for name, value in _values(rng, shape).items() if rng.random() < odds.get(name, 1)}


def update(rng: Random, shape: Shape, count: int) -> list[dict[str, Any]]:
    """The new fields of each record. Now and then they are ones that must be refused."""
    odds = {"score": 0.7, "label": 0.3, "terminated": 0.02, "truncated": 0.02, "image": 0.4 * shape.heavy}
    names = [name for name in _values(rng, shape) if rng.random() < odds.get(name, 0.15)]
    if "image" in names and "mask" in names:
        names.remove("mask")
    rows = [_values(rng, shape) for _ in range(count + (rng.random() < 0.03))]
    if rng.random() < 0.1:
        rng.choice(rows)["label"] = None
    return [{name: row[name] for name in names} for row in rows]


def fields(rng: Random) -> list[str]:
    return rng.sample(_FIELDS, rng.randint(1, 4))


def condition(rng: Random, name: str) -> Any:
    return rng.choice(_CONDITIONS[name])


def narrowing(rng: Random, focus: Focus, indexed: list[str], may_view: bool) -> Narrowing:
    names = ["_version", "_priority", *indexed * 2] if rng.random() < 0.95 else ["image"]
    where = {name: condition(rng, name) for name in rng.choices(names, k=rng.choice([1, 1, 1, 2]))}
    return Narrowing(
        fields(rng) if rng.random() < 0.3 * focus.changes else None,
        where if rng.random() < 0.35 * focus.changes else None,
        narrowing(rng, CHANGES, indexed, False) if may_view and rng.random() < 0.3 * focus.changes else None,
    )


def write(rng: Random, focus: Focus, shape: Shape) -> Write:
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
        [_step(rng, focus, shape) for _ in range(count)],
        priorities(rng, count) if rng.random() < 0.5 else None,
        each(0.6, [0, 1, 2, 3, 4]),
        groups,
        rng.choice([None, None, 1, *[usual_size] * 5]) if any(groups) else None,
        each(focus.episodes, [0, "0"]),
        rng.choice(_WRITE_KEYS) if rng.random() < 0.1 else None,
    )


def read(rng: Random, focus: Focus, leasing: bool) -> Read:
    chosen = _plain_read(rng, focus, leasing)
    if not focus.rollouts:
        return chosen
    if isinstance(chosen.unit, Groups) and rng.random() < 0.5:
        chosen = chosen._replace(
            unit=Groups(rng.choice(["score", "score", "score", "task", "terminated", "image"]))
        )
    if rng.random() < 0.5:
        chosen = chosen._replace(strategy=rng.choice([*_CURRICULA, *[Fifo()] * 7 * leasing]))
    if rng.random() < 0.5:
        wider = chosen._replace(n=rng.choice([2, 4, 99]), budget=rng.choice(_BUDGETS))
        return wider if leasing else chosen._replace(distinct=True)
    return chosen


def _plain_read(rng: Random, focus: Focus, leasing: bool) -> Read:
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
