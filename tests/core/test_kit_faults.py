"""The kit's model finds a fault that is planted in each feature of the engine."""

import msgspec
import numpy as np
import pytest

from rollstore._api import mix, scan
from rollstore._api.continuity import Continuity
from rollstore._api.lease import AsyncLease, Lease
from rollstore._api.view import View, given
from rollstore._engine import describing, reading, repacking, stage, timers
from rollstore._extensions.hooks import Hooks
from rollstore._format import checkpoint
from rollstore._format.rules import attempts, choosing, deliveries, handles, marks, room, writes
from rollstore._format.state import budgets, groups, variety
from rollstore._format.state.chunks import Chunks
from rollstore._format.state.records import Records
from rollstore._payloads.frame_pool import FramePool
from rollstore._payloads.memory import MemoryPayloads
from rollstore._payloads.stored import StoredPayloads
from rollstore._records import fields
from rollstore._selection import curricula, pickers, read, where
from rollstore._tables.table import NO_ROWS
from rollstore.testing import check


def nothing(*arguments):
    pass


def counts_afresh(shares, n, real=mix._Shares.counts):
    return real(mix._Shares(shares._shares), n)


async def requeue_at_once(lease, delay=0, *, update=None, version=None, real=AsyncLease.requeue):
    await real(lease, update=update, version=version)


def ack_without_update(lease, *, update=None, version=None, real=Lease.ack):
    real(lease)


def requeue_without_update(lease, delay=0, *, update=None, version=None, real=Lease.requeue):
    real(lease, delay)


def find_kept_ones_too(records, ids):
    return records.table.find_living(ids)


def note_without_readying(records, rows, notes, among=None, real=Records.note):
    """Writes are noted as ever, but updates leave the statuses alone."""
    if among is None:
        real(records, rows, notes)
    for name in notes.keys() & records.noted.keys():
        records.noted[name].set(rows, notes[name], among)
    records.indexes.clear()


def notes_of_no_field(batch, name, real=describing.notes_on):
    return real(batch, "no such field")


def no_veto(filter, records, conditions, real=reading.narrowed):
    """For samples. A lease checks its records again, and would try for ever."""
    narrow = real(filter, records, conditions)
    return narrow if filter.subscription else msgspec.structs.replace(narrow, vetoes=filter.vetoes)


def unrounded(value, real=where._bounds):
    return real(value) * 0 + value


def view_without_where(view, fields, conditions):
    return given(view._fields if fields is None else fields, conditions)


def in_order_of_ids(*arguments, real=marks._first_order):
    return np.sort(real(*arguments))


def forget_the_rewind(state, added, columns, real=checkpoint._load_format_2):
    real(state, added, columns)
    for subscription in state.records.subscriptions.values():
        subscription.rewound = NO_ROWS


def take_all_for_the_first(self, frames, real=FramePool.add):
    return real(self, frames[:1].repeat(len(frames), 0))


def repack_backwards(batch, field, framing, real=repacking.cut_field):
    return real(batch.take(np.arange(len(batch))[::-1]), field, framing)


def staged_backwards(columns, start, stop, real=stage.StageColumns.records):
    return real(columns, start, stop).take(np.arange(stop - start)[::-1])


def forget_attempts(state, added, columns, real=checkpoint._load_format_2):
    real(state, added, columns)
    state.attempts.clear()


def forget_reservations(state, added, columns, real=checkpoint._load_format_2):
    real(state, added, columns)
    state.reservations.clear()


def only_the_open_group(table, key):
    return [table.open[key]] if key in table.open else []


def one_unit_too_many(lengths, budget, real=budgets.fitting):
    count, used_up = real(lengths, budget)
    return min(count + 1, len(lengths)), used_up


def never_used_up(lengths, budget, real=budgets.fitting):
    return real(lengths, budget)[0], False


def judge_only_ready_groups(records, subscription, field):
    return choosing.for_lease(records, subscription)


def requeue_without_version(lease, delay=0, *, update=None, version=None, real=Lease.requeue):
    real(lease, delay, update=update)


def cursor_at_the_start(text, real=scan.parse_cursor):
    return real(text)._replace(passed=0, given=0)


# The part of the model and a seed at which it finds the fault; then what to replace, and with what.
FAULTS = {
    "lifo": (
        "replay",
        0,
        pickers.NewestFirst,
        "pick",
        lambda self, *given: pickers.OldestFirst().pick(*given),
    ),
    "alpha": ("replay", 0, pickers.ByMass, "mass", lambda self, priorities: priorities + self.eps),
    "failures": ("queue", 0, deliveries, "_fail", lambda state, subscription, rows: rows),
    "eviction": ("replay", 0, room, "_evict", nothing),
    "waiting writes": ("queue", 1, writes, "admit_parked", nothing),
    "dead handles": ("queue", 0, handles, "_let_go", nothing),
    "plain sample": ("replay", 0, reading, "random_ranks", lambda rng, n, count, first: np.full(n, -1)),
    "staged write": ("queue", 7, stage.StageColumns, "records", staged_backwards),
    "mix: remainders": ("replay", 0, mix._Shares, "counts", counts_afresh),
    "mix: priorities": ("replay", 1, mix._Mix, "update_priorities", nothing),
    "hooks: before_write": ("queue", 0, Hooks, "before_write", lambda self, records: records),
    "hooks: gaps in episodes": ("episodes", 2, Continuity, "find_breaks", lambda self, batch: nothing),
    "hooks: after_write": ("queue", 0, Hooks, "after_write", nothing),
    "hooks: after_read": ("queue", 0, Hooks, "after_read", nothing),
    "hooks: after_evict": ("replay", 0, Hooks, "after_evict", nothing),
    "declared fields": ("queue", 0, fields.Field, "cast", lambda self, array, shape, most_bytes: array),
    "async delay": ("queue", 7, AsyncLease, "requeue", requeue_at_once),
    "get: kept records": ("changes", 2, Records, "find_present", find_kept_ones_too),
    "frames": ("changes", 2, FramePool, "add", take_all_for_the_first),
    "update in memory": ("changes", 0, MemoryPayloads, "patch", nothing),
    "update: cache": ("changes", 0, StoredPayloads, "patch", nothing),
    "update: sizes": ("changes", 0, Records, "resize", nothing),
    "update: freeing": ("changes", 0, Chunks, "release", Chunks.release_own),
    "update: repacking": ("changes", 5, repacking, "cut_field", repack_backwards),
    "ack(update=)": ("changes", 3, Lease, "ack", ack_without_update),
    "requeue(update=)": ("changes", 2, Lease, "requeue", requeue_without_update),
    "fields=": ("changes", 0, reading, "projected", lambda batch, fields: batch),
    "wait_for: giving up": ("changes", 1, Records, "stranded", lambda self, rows: rows[:0]),
    "wait_for: end of the stream": ("changes", 1, timers, "_waits_after_the_end", lambda state: False),
    "wait_for: updates": ("changes", 0, Records, "note", note_without_readying),
    "indexed: later": ("changes", 3, describing, "notes_on", notes_of_no_field),
    "where: groups": ("changes", 11, reading, "narrowed", no_veto),
    "where: float32": ("changes", 0, where, "_bounds", unrounded),
    "view": ("changes", 0, View, "_bound", view_without_where),
    "mark: keeping": ("changes", 0, Records, "pinned", lambda self, rows: np.zeros(len(rows), bool)),
    "mark: eviction": ("changes", 11, Records, "retire", Records.remove),
    "unmark": ("changes", 14, marks, "_let_go_of_unpinned", nothing),
    "rewind: leases": ("changes", 0, marks, "_take_back", lambda *arguments: NO_ROWS),
    "rewind: max_version": ("changes", 0, marks, "_discard_newer", nothing),
    "rewind: order": ("changes", 2, marks, "_first_order", in_order_of_ids),
    "rewind: after a restart": ("changes", 2, checkpoint, "_load_format_2", forget_the_rewind),
    "attempt: replacing": ("rollouts", 0, attempts, "replace_lower", nothing),
    "attempt: late members": ("rollouts", 0, attempts, "late_members", nothing),
    "attempt: after a timeout": ("rollouts", 1, groups.GroupTable, "incomplete_under", only_the_open_group),
    "attempt: after a restart": ("rollouts", 1, checkpoint, "_load_format_2", forget_attempts),
    "min_group_size": ("rollouts", 7, groups.GroupTable, "complete_early", groups.GroupTable.close),
    "reserve: writing": ("rollouts", 1, writes, "_reservation_for", nothing),
    "reserve: after a restart": ("rollouts", 5, checkpoint, "_load_format_2", forget_reservations),
    "budget: fitting": ("rollouts", 0, budgets, "fitting", one_unit_too_many),
    "budget: waiting": ("rollouts", 0, budgets, "fitting", never_used_up),
    "varied": ("rollouts", 0, variety, "are_uniform", lambda selection, anchors, field: anchors < 0),
    "varied: waiting groups": ("rollouts", 11, reading, "for_judging", judge_only_ready_groups),
    "distinct": ("rollouts", 2, read.Read, "distinct", False),
    "curricula": ("rollouts", 0, curricula, "_finite", np.nan_to_num),
    "requeue(version=)": ("rollouts", 2, Lease, "requeue", requeue_without_version),
    "scan(after=)": ("rollouts", 0, scan, "parse_cursor", cursor_at_the_start),
    "dropped: after a rewind": ("changes", 0, marks, "SKIP_REASONS", ()),
}
IN_MEMORY = {"plain sample", "staged write", "update in memory"}


@pytest.mark.parametrize("fault", FAULTS)
def test_the_model_notices_a_fault_in_the_engine(monkeypatch, tmp_path, fault):
    part, first_seed, *replacement = FAULTS[fault]
    monkeypatch.setattr(*replacement)
    target = "queue://" if fault in IN_MEMORY else f"sqlite:///{tmp_path}/a.db"
    # A change to the model's odds moves the seed, so it looks further.
    reports = (check(target, seed=first_seed + more, only=[f"model_{part}"]) for more in range(100))
    assert "after these calls" in str(next((report for report in reports if not report.passed), None))
