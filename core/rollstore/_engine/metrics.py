"""A buffer's figures as flat numbers, for dashboards."""

from typing import Any, NamedTuple

import numpy as np

from rollstore._engine.clients import seconds_since
from rollstore._engine.interface import Command
from rollstore._engine.local import LocalEngine
from rollstore._engine.stalls import CAUSES
from rollstore._engine.stats import merged_stats, stats_of
from rollstore._format.state.records import NO_VERSION
from rollstore._format.state.state import State


class Metric(NamedTuple):
    """Its key is its name and then the values of its labels, with "/" between them."""

    help: str
    labels: tuple[str, ...] = ()


_BY_SUBSCRIPTION = ("subscription",)
_TOTALS = ("written", "acknowledged", "failed", "stale", "filtered", "evicted", "sampled")
_STATUSES = ("ready", "leased", "delayed", "waiting")
METRICS = {
    "size": Metric("Records that are stored"),
    "bytes": Metric("Bytes of the stored records"),
    "fill": Metric("The share that is used of the tightest bound"),
    "incomplete_groups": Metric("Groups that lack members"),
    "open_episodes": Metric("Stored episodes that have not ended"),
    "reserved": Metric("Records for which room is reserved"),
    "waiting_writes": Metric("Writes that wait for room"),
    "writers": Metric("Writers that have acquired the stream"),
    "clients": Metric("Handles that the buffer knows of"),
    "marked_bytes": Metric("Bytes that are stored only for a rewind"),
    **{status: Metric(f"Records that are {status}", _BY_SUBSCRIPTION) for status in _STATUSES},
    "set_aside": Metric("Records that are set aside", ("reason",)),
    "dropped": Metric("Records that a subscription never got", ("subscription", "reason")),
    "stalled": Metric("1 while this cause can make calls wait", ("cause",)),
    "oldest_record_seconds": Metric("Age of the oldest stored record"),
    "oldest_ready_seconds": Metric("Age of the oldest record that is ready", _BY_SUBSCRIPTION),
    "longest_lease_seconds": Metric("Age of the oldest lease", _BY_SUBSCRIPTION),
    "longest_write_wait_seconds": Metric("How long the first waiting write has waited"),
    "write_wait_seconds_total": Metric("Time that writes of all handles have waited for room"),
    "staleness_mean": Metric("Versions by which the stored records lag, on average"),
    "staleness_max": Metric("Versions by which the oldest stored version lags"),
    **{f"{name}_total": Metric(f"Records {name} so far") for name in _TOTALS},
}


class Measures(NamedTuple):
    """`stats`, and what metrics need besides, in a form that adds up over shards."""

    stats: dict[str, Any]
    ages: dict[str, float | None]  # by the metric's key; None where release 0.1.0 left no time
    write_wait: float
    versions: list[tuple[int, int, int, float]]  # for each shard: the count, least, most and sum


class Measure(Command[Measures]):
    def run(self, engine: LocalEngine) -> Measures:
        state = engine.current_state()
        rows = state.records.table.living()
        rows = rows[state.records.visible(rows)]
        ages = {"oldest_record_seconds": _age_of_first(state, rows)} | {
            f"oldest_ready_seconds/{name}": _age_of_first(state, subscription.oldest_ready(1))
            for name, subscription in state.records.subscriptions.items()
        }
        known = state.records.version[rows]
        known = known[known != NO_VERSION]
        versions = []
        if len(known):
            versions.append((len(known), int(known.min()), int(known.max()), float(known.sum(dtype=float))))
        return Measures(stats_of(engine.session), ages, state.history.write_wait, versions)

    def merged(self, results: list[Measures]) -> Measures:
        ages = {key: [each.ages.get(key) for each in results] for key in results[0].ages}
        return Measures(
            merged_stats([each.stats for each in results]),
            {key: None if None in own else max(filter(None, own), default=0) for key, own in ages.items()},
            sum(each.write_wait for each in results),
            [versions for each in results for versions in each.versions],
        )


def _age_of_first(state: State, rows: np.ndarray) -> float | None:
    if not len(rows):
        return 0.0
    return seconds_since(state.history.write_times.of(int(state.records.table.ids[rows[0]])))


def flattened(measures: Measures, version: int | None) -> dict[str, float]:
    """Staleness counts from `version`, or else from the newest one that is stored."""
    stats, clients = measures.stats, measures.stats["clients"]
    counts = ("size", "bytes", "incomplete_groups", "open_episodes", "reserved", "waiting_writes", "writers")
    flat: dict[str, float] = {name: stats[name] for name in counts}
    used = {
        "capacity": stats["size"] + stats["reserved"],
        "max_bytes": stats["bytes"],
        "max_groups": stats["groups"],
    }
    if shares := [amount / bound for name, amount in used.items() if (bound := stats["settings"][name])]:
        flat["fill"] = max(shares)
    flat["clients"] = len(clients)
    flat["marked_bytes"] = max((mark["bytes"] for mark in stats["marks"].values()), default=0)
    leases = [lease for client in clients for lease in client["leases"]]
    for name, statuses in stats["subscriptions"].items():
        flat |= {f"{status}/{name}": statuses.get(status, 0) for status in _STATUSES}
        flat |= {f"dropped/{name}/{reason}": count for reason, count in stats["dropped"][name].items()}
        flat[f"longest_lease_seconds/{name}"] = _longest(
            [each for each in leases if each["subscription"] == name]
        )
    flat |= {f"set_aside/{reason}": count for reason, count in stats["set_aside"].items()}
    causes = {stall["cause"] for stall in stats["stalls"]}
    flat |= {f"stalled/{cause}": int(cause in causes) for cause in CAUSES}
    flat |= {key: seconds for key, seconds in measures.ages.items() if seconds is not None}
    flat["longest_write_wait_seconds"] = _longest(
        [each for client in clients for each in client["waiting_writes"]]
    )
    flat["write_wait_seconds_total"] = measures.write_wait
    if measures.versions:
        sizes, least, most, sums = zip(*measures.versions, strict=True)
        newest = max(most) if version is None else version
        flat |= {"staleness_mean": newest - sum(sums) / sum(sizes), "staleness_max": newest - min(least)}
    return flat | {f"{name}_total": stats["totals"][name] for name in _TOTALS}


def _longest(held: list[dict[str, Any]]) -> float:
    return max((each["seconds"] or 0.0 for each in held), default=0.0)
