"""Updates for one handle: checking the new values against the records, and building the entry."""

import contextlib

import numpy as np

from rollstore._base.errors import RecordError
from rollstore._engine.interface import Change
from rollstore._engine.replica import RecordsRemoved, Replica
from rollstore._engine.session import Session
from rollstore._format import entries
from rollstore._format.entries_2 import FieldChunks, Update
from rollstore._format.notes import names_within, notes_on
from rollstore._format.state.chunks import NO_PART
from rollstore._format.state.state import Refusal
from rollstore._records.column_set import ColumnSet, Matching
from rollstore._records.columns import bad_field
from rollstore._records.fields import cast_fields
from rollstore._records.projection import top_level
from rollstore._records.sizes import measure
from rollstore._records.values import Limits, too_large


def apply(
    session: Session, limits: Limits, change: Change, settles: entries.Ack | entries.GiveBack | None = None
) -> int:
    """Returns the entry's outcome. The caller is inside the session."""
    replica = session.replica
    while True:
        entry, values = plan(replica, limits, change)
        if not len(entry.ids):
            return 0 if settles is None else session.count(settles)
        entry.settles, before = settles, replica.state.updates
        if (outcome := session.count(entry, values)) != Refusal.LACKS_NOTES:
            break
    state = replica.state
    if replica.does_io and settles is None and state.updates == before + 1 and outcome == len(entry.ids):
        replica.payloads.keep(state.records.table.find(entry.ids), values)
    return outcome


def plan(replica: Replica, limits: Limits, change: Change) -> tuple[Update, ColumnSet]:
    """The entry and the values for the records that are still there. Raises RecordError for bad values."""
    replica.sync()
    settings, (ids, values) = replica.state.settings, change
    names = values.top_level_names()
    if settings.fields:
        values = cast_fields(values, settings.fields, limits)
    for name in names_within(settings.required_fields, set(names)):
        if (lacking := values.lacking(name)).any():
            raise bad_field(int(lacking.argmax()), (name,), "it is required, and cannot be taken away")
    while True:
        with contextlib.suppress(RecordsRemoved):
            return _planned(replica, limits, ids, values, names)


def _planned(
    replica: Replica, limits: Limits, ids: np.ndarray, values: ColumnSet, names: list[str]
) -> tuple[Update, ColumnSet]:
    records = replica.state.records
    rows, from_the_end = np.unique(records.table.find(ids)[::-1], return_index=True)  # so the last one wins
    present = records.present(rows)
    rows, among = rows[present], len(ids) - 1 - from_the_end[present]
    if not len(rows):
        return Update(rows, [], [], {}), values
    values = values.take(among)
    fields = [FieldChunks(name, measure(values.only({name})).astype(np.int64)) for name in names]
    if replica.payloads.keeps_sizes(rows, values):
        old_sizes = [field.sizes for field in fields]
    else:
        old_sizes = _old_sizes(replica, limits, rows, values, among)
        sizes = records.size[rows] + sum(
            field.sizes - old for field, old in zip(fields, old_sizes, strict=True)
        )
        if sizes.max() > limits.record_bytes:
            raise bad_field(int(among[sizes.argmax()]), (), too_large(sizes.max(), limits.record_bytes))
    notes = {
        name: notes_on(values, name) for name in names_within(replica.state.settings.noted_fields, set(names))
    }
    return Update(ids[among], fields, old_sizes, notes, versions=values.meta.versions), values


def _old_sizes(
    replica: Replica, limits: Limits, rows: np.ndarray, values: ColumnSet, among: np.ndarray
) -> list[np.ndarray]:
    """Of each field that is replaced. It loads no layer, and from own chunks only what it has to."""
    names, layers = values.top_level_names(), replica.state.chunks.layers
    layered = {name: layer.part[rows] != NO_PART for name, layer in layers.items()}
    apart = {name for name, mask in layered.items() if mask.all() or name not in names}
    old = ColumnSet({}, len(rows))
    if not apart.issuperset(names):
        framing, touched = replica.state.settings.framing, top_level(tuple(names)) or frozenset()

        def is_needed(name: str) -> bool:
            return name not in apart and (name in touched or not (framing and framing.shares_any([name])))

        needed = Matching(is_needed)
        old = replica.payloads.peek(rows, needed) or replica.gather(rows, needed, cache=False)
    for name in names:
        outer = name.partition(".")[0]
        if outer != name and (len(old.path_of(name) or ()) > 1 or outer in layers):
            raise RecordError(
                f"update replaces whole fields: give all of {outer!r}, not {name!r}. Nothing was changed."
            )
    own_names = {*old.top_level_names(), *(name for name, mask in layered.items() if mask.any())}
    noted_inside = set(names_within(replica.state.settings.noted_fields, set(names))) - set(names)
    if ambiguous := own_names & noted_inside:
        name = min(ambiguous)
        raise RecordError(
            f"{name!r} is a field of its own, so a mapping {name.partition('.')[0]!r} would make that name "
            "ambiguous. Nothing was changed."
        )
    columns = [c for path, c in old.columns.items() if path[0] not in names] + list(values.columns.values())
    if len(columns) + len(apart) > limits.fields:
        counts = sum(
            [c.present().astype(int) for c in columns] + [layered[name] for name in apart - set(names)]
        )
        if np.max(counts) > limits.fields:
            raise bad_field(
                int(among[np.argmax(counts)]), (), f"more than limits.fields = {limits.fields} fields"
            )
    return [
        layers[name].size[rows] if name in apart else measure(old.only({name})).astype(np.int64)
        for name in names
    ]
