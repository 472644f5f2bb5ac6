"""The model's rules for leases, samples and scans."""

import math
from collections import Counter
from typing import Any, NamedTuple, NoReturn

import numpy as np

from rollstore._base.errors import ConfigError, EndOfStream, RecordError, WaitTimeoutError, WriterLostError
from rollstore.strategies import (
    Candidates,
    Fifo,
    HighestPriority,
    LeastUsed,
    Lifo,
    Near,
    Prioritized,
    Sorted,
    Uniform,
)
from rollstore.testing._expecting import expect
from rollstore.testing._model import choosing
from rollstore.testing._model.buffer import Client, Holding, Model, Record
from rollstore.testing._model.narrowing import Narrowing, only
from rollstore.testing._model.writes import readers_are_behind
from rollstore.units import Episodes, Groups, NStep, Slices

Unit = list[Record]
Row = dict[str, Any]
"""What a batch should show for one record: its `data`, and its metadata under the names in `Batch`."""


class Read(NamedTuple):
    n: int
    strategy: Any
    unit: Any
    min_version: int | None
    narrowing: Narrowing = Narrowing()
    distinct: bool = False
    budget: dict[str, int] | None = None

    @property
    def keywords(self) -> dict[str, Any]:
        plain = {name: getattr(self, name) for name in ("n", "strategy", "unit", "min_version")}
        plain |= {name: value for name in ("distinct", "budget") if (value := getattr(self, name))}
        return plain | self.narrowing.keywords


class Freshest:
    """A strategy of a user's own, which looks at all that it is shown."""

    def pick(self, candidates: Candidates, n: int, rng: np.random.Generator) -> np.ndarray:
        return np.lexsort((-candidates.ids, candidates.priorities, candidates.uses, -candidates.versions))[:n]

    def __repr__(self) -> str:
        return "Freshest()"


def row_of(record: Record, client: Client, fields: list[str] | None = None) -> Row:
    return {
        "data": only(record.data, fields),
        "ids": record.id,
        "priorities": record.priority,
        "versions": -1 if record.version is None else record.version,
        "groups": record.group.key if record.group else None,
        "episodes": record.episode.id if record.episode else -1,
        "uses": record.uses + client.samples[record.id],
    }


def _is_fresh(record: Record, min_version: int | None) -> bool:
    return min_version is None or record.version is None or record.version >= min_version


def _is_random(read: Read) -> bool:
    return isinstance(read.strategy, Uniform | Prioritized) or bool(getattr(read.strategy, "temperature", 0))


def _whole_units(model: Model, unit: Any) -> list[Unit]:
    if isinstance(unit, Groups):
        return [each for each in model.groups() if not each[0].group or each[0].group.complete]
    if isinstance(unit, Episodes):
        episodes = dict.fromkeys(record.episode for record in model.records)
        return [
            each.steps
            for each in episodes
            if each and each.finished and model.stored(each.steps) == each.steps
        ]
    return [[record] for record in model.records]


def _window(record: Record, unit: NStep | Slices) -> Unit:
    """Empty while it is incomplete."""
    length = unit.n if isinstance(unit, NStep) else unit.length
    steps = record.episode.steps if record.episode else [record]
    window = steps[steps.index(record) :][:length]
    may_be_short = isinstance(unit, NStep) and (not record.episode or record.episode.finished)
    return window if len(window) == length or may_be_short else []


def _window_data(steps: Unit, unit: NStep | Slices, fields: list[str] | None) -> dict[str, Any]:
    if isinstance(unit, Slices):
        names = ("reward", "next_obs", "terminated", "truncated")
        return only({name: np.stack([step.data[name] for step in steps]) for name in names}, fields)
    last = steps[-1].data
    data = (
        steps[0].data
        | {name: last[name] for name in ("next_obs", "terminated", "truncated")}
        | {"reward": np.float32(sum(unit.gamma**k * step.data["reward"] for k, step in enumerate(steps)))}
    )
    return only(data, fields) | {
        "discount": np.float32(0 if last["terminated"] else unit.gamma ** len(steps))
    }


def _priority(unit: Unit) -> float:
    return max(record.priority for record in unit)


def _ranked(units: list[Unit], strategy: Any, client: Client) -> list[Unit]:
    """Best first. The units come oldest first, and sorting keeps the order of equals."""

    def uses(unit: Unit) -> int:
        return max(each.uses for each in unit) + max(client.samples[each.id] for each in unit)

    def version(unit: Unit) -> int:
        return min((each.version for each in unit if each.version is not None), default=-1)

    match strategy:
        case Fifo():
            return units
        case Lifo():
            return units[::-1]
        case HighestPriority(decay=decay):
            return sorted(units, key=lambda unit: decay * uses(unit) - _priority(unit))
        case Sorted() | Near():
            return sorted(units, key=lambda unit: choosing.rank(unit, strategy))
        case LeastUsed(ties=ties):
            return sorted(units if ties == "oldest" else units[::-1], key=uses)
    return sorted(units, key=lambda unit: (-version(unit), uses(unit), _priority(unit), -unit[0].id))


def _odds(units: list[Unit], strategy: Any) -> list[Row]:
    if isinstance(strategy, Uniform):
        return [{"probabilities": 1 / len(units), "weights": 1.0} for _ in units]
    if isinstance(strategy, Near):
        return [{"probabilities": chance, "weights": 1.0} for chance in choosing.chances(units, strategy)]
    if any(_priority(unit) < 0 for unit in units):
        raise RecordError
    masses = [(_priority(unit) + strategy.eps) ** strategy.alpha for unit in units]
    chances = [mass / sum(masses) for mass in masses]
    weights = [(len(units) * chance) ** -strategy.beta for chance in chances]
    return [{"probabilities": p, "weights": w / max(weights)} for p, w in zip(chances, weights, strict=True)]


def _pick(
    units: list[Unit], allowed: list[float], read: Read, client: Client, drawn: list[int] | None
) -> list[tuple[Unit, Row]]:
    """Up to `n` units with their odds. Any random picks will do, so it follows those really `drawn`."""
    if not _is_random(read):
        return [(unit, {}) for unit in _ranked(units, read.strategy, client)[: read.n]]
    offers = {unit[0].id: (unit, odds) for unit, odds in zip(units, _odds(units, read.strategy), strict=True)}
    urn = [
        first for first, times in zip(offers, allowed, strict=True) for _ in range(int(min(times, read.n)))
    ]
    if drawn is None or len(drawn) != min(read.n, len(urn)):
        drawn = urn[: read.n]
    expect(Counter(drawn) <= Counter(urn), f"it drew the units at ids {drawn}, but only {urn} were on offer")
    return [offers[first] for first in drawn]


def _raise_if_over(model: Model) -> None:
    if model.stream != "open":
        raise EndOfStream if model.stream == "ended" else WriterLostError


def _most_at_once(model: Model, read: Read) -> int:
    bounds = ["capacity", "max_groups"] if isinstance(read.unit, Groups) else ["capacity"]
    return int(min(model.settings[bound] or read.n for bound in bounds))


def _time_out(model: Model, read: Read, needs_n_at_once: bool) -> NoReturn:
    raise ConfigError if needs_n_at_once and read.n > _most_at_once(model, read) else WaitTimeoutError


def _drop_stale(model: Model, subscription: str, read: Read) -> None:
    skipped = []
    for members in model.groups():
        ready = [record for record in members if record.status[subscription] == "ready"]
        if any(
            not _is_fresh(record, read.min_version) and read.narrowing.matches(record) for record in ready
        ):
            for record in ready:
                model.skip(record, subscription, "stale")
            if members[0].group:
                members[0].group.stale_for.add(subscription)
            skipped += ready
    if skipped:
        model.settle(skipped)
        model.admit()
        _drop_stale(model, subscription, read)


def _replayed_first(units: list[Unit], again: list[Record]) -> list[Unit]:
    return sorted(
        units, key=lambda unit: min((again.index(each) for each in unit if each in again), default=len(again))
    )


def _with_the_undrawn(units: list[Unit], drawn: list[int], budget: dict[str, int]) -> list[int]:
    """A random lease may have stopped at any unit that did not fit, so those come next."""
    taken = [unit for unit in units if unit[0].id in drawn]
    others = [unit for unit in units if unit not in taken]
    return drawn + [unit[0].id for unit in sorted(others, key=lambda u: choosing.fits([*taken, u], budget))]


def lease(
    model: Model, client: Client, read: Read, subscription: str, partial: bool, drawn: list[int] | None
) -> tuple[Holding | None, list[list[Row]]]:
    if isinstance(read.unit, NStep | Slices):
        raise ConfigError
    client.prioritized |= isinstance(read.strategy, Prioritized)
    if subscription not in model.settings["subscriptions"]:
        raise ConfigError
    read.narrowing.check(model)
    _drop_stale(model, subscription, read)
    choosing.check_indexed(model, read.strategy, read.unit, read.budget)
    while choosing.drop_uniform(model, subscription, getattr(read.unit, "varied", None), read.narrowing):
        _drop_stale(model, subscription, read)
    harmless = {"ready"} if isinstance(read.unit, Episodes) else {"ready", "done"}
    units = [
        ready
        for unit in _whole_units(model, read.unit)
        if {model.status(record, subscription) for record in unit} <= harmless
        if (ready := [record for record in unit if record.status[subscription] == "ready"])
        if read.narrowing.matches(*ready)
    ]
    if isinstance(read.strategy, Fifo):
        units = _replayed_first(units, model.replays.get(subscription, []))
    statuses = {model.status(record, subscription) for record in model.records}
    more_may_come = model.stream == "open" or "waiting" in statuses
    least = read.n if more_may_come and not partial else 1
    in_first_order = isinstance(read.strategy, Fifo) and not read.narrowing.conditions
    ends = [r for r in model.replays.get(subscription, []) if subscription in r.filled and in_first_order]
    if read.budget:
        least = 1 if choosing.within(units, read.budget, ends)[1] else min(least, _most_at_once(model, read))
    if len(units) < least:
        holds_one = any(each.client is client and each.subscription == subscription for each in model.leases)
        if not statuses & {"delayed", "waiting"} and (holds_one or "leased" not in statuses):
            _raise_if_over(model)
        return (None, []) if partial else _time_out(model, read, needs_n_at_once=not read.budget)
    if read.budget and drawn:
        drawn = _with_the_undrawn(units, drawn, read.budget)[: read.n]
    picks = _pick(units, [1] * len(units), read, client, drawn)
    if read.budget:
        count, used_up = choosing.within([unit for unit, _ in picks], read.budget, ends)
        picks, last = picks[:count], picks[count - 1][0][-1]
        if used_up and in_first_order and subscription in model.marks and subscription not in last.turns:
            last.filled.add(subscription)
    holding = Holding(subscription, [record for unit, _ in picks for record in unit], client)
    model.leases.append(holding)
    model.give_turns(holding)
    model.totals["leased"] += len(holding.records)
    for record in holding.records:
        record.status[subscription] = "leased"
        record.uses += 1
    return holding, [
        [row_of(record, client, read.narrowing.shown) | odds for record in unit] for unit, odds in picks
    ]


def _may_sample(model: Model) -> bool:
    if len(model.visible) < (model.settings["min_size"] or 0):
        return False
    if not model.settings["samples_per_insert"] or model.stream != "open":
        return True
    owed, tolerance = model.samples_owed()
    return owed >= -tolerance or bool(model.waiting)


def sample(model: Model, client: Client, read: Read, drawn: list[int] | None) -> list[list[Row]]:
    client.prioritized |= isinstance(read.strategy, Prioritized)
    read.narrowing.check(model)
    choosing.check_indexed(model, read.strategy, read.unit, None)
    fields = read.narrowing.shown
    most_uses = model.settings["max_uses"] or math.inf
    overlapping = isinstance(read.unit, NStep | Slices)

    def shown(unit: Unit) -> Unit:
        return _window(unit[0], read.unit) if overlapping else unit

    units = [
        unit
        for unit in _whole_units(model, read.unit)
        if shown(unit) and read.narrowing.matches(*unit) and all(record.uses < most_uses for record in unit)
        if all(each in model.visible and _is_fresh(each, read.min_version) for each in shown(unit))
        if not choosing.is_uniform(unit, getattr(read.unit, "varied", None))
    ]
    allowed = [1 if read.distinct else most_uses - max(record.uses for record in unit) for unit in units]
    enough = len(units) >= (read.n if read.distinct else 1)
    picks = _pick(units, allowed, read, client, drawn) if enough and _may_sample(model) else []
    if len(picks) < read.n:
        _raise_if_over(model)
        if model.waiting and readers_are_behind(model):  # or they and this reader would wait for each other
            _count_sample(model, client, [], read.n)
            model.admit()
            return sample(model, client, read, drawn)
        _time_out(model, read, read.distinct or not (_is_random(read) or isinstance(read.strategy, Freshest)))
    _count_sample(model, client, [record for unit, _ in picks for record in unit], read.n)
    rows = [
        [
            row_of(record, client, fields)
            | odds
            | ({"data": _window_data(shown(unit), read.unit, fields)} if overlapping else {})
            for record in unit
        ]
        for unit, odds in picks
    ]
    model.admit()
    return rows


def _count_sample(model: Model, client: Client, records: list[Record], units: int) -> None:
    if not model.settings["max_uses"] and not model.settings["samples_per_insert"]:
        client.samples.update(record.id for record in records)
        return
    for record in records:
        record.uses += 1
    model.totals["sampled"] += units
    model.ratio_samples += units
    model.remove_spent(records)


def scan(
    model: Model,
    narrowing: Narrowing,
    batch_size: int,
    epochs: int,
    offset: int,
    shard: tuple[int, int],
    drop_last: bool,
) -> list[list[Record]]:
    rank, world = shard
    narrowing.check(model)
    records = list(filter(narrowing.matches, model.visible))
    own = records[rank::world]
    if drop_last:  # every rank then has as many whole batches
        own = own[: len(records) // world // batch_size * batch_size]
    batches = []
    for epoch in range(epochs):
        left = own[max(offset - epoch * len(own), 0) :]
        batches += [left[start : start + batch_size] for start in range(0, len(left), batch_size)]
    return [batch for batch in batches if len(batch) == batch_size or not drop_last]
