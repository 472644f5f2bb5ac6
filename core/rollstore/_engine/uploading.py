"""Starts a buffer in storage from a snapshot."""

import itertools
from collections.abc import Callable

import numpy as np

from rollstore._engine.compaction import checkpoint_of
from rollstore._engine.replica import NextHeader, Replica
from rollstore._format import entries
from rollstore._format.headers import Header
from rollstore._format.snapshot import Snapshot
from rollstore._format.state.state import Outcome
from rollstore._payloads.chunking import HEAVY_BYTES, cut, cut_heavy, heavy_fields
from rollstore._storage.chunk import Chunk

Append = Callable[[Header, list[Chunk], int], Outcome]
"""Appends in at least the given format."""


def upload(replica: Replica, snapshot: Snapshot, next_header: NextHeader, append: Append) -> bool:
    """The buffer comes into being with the last entry, so a restore that fails can be run again."""
    state, framing = snapshot.state, snapshot.state.settings.framing
    own_framing = framing if replica.backend.keeps_bytes else None
    runs = [np.empty((5, 0), np.int64)]
    for rows, batch in snapshot.parts():
        ids, sizes = state.records.table.ids[rows], state.records.size[rows]
        heavy = heavy_fields(batch, sizes, HEAVY_BYTES, replica.backend, framing) if state.format > 1 else []
        batch, sizes, layered = cut_heavy(batch, sizes, heavy, framing)
        gaps = np.flatnonzero(np.diff(ids) != 1) + 1  # the ids in a run must have none
        spans = itertools.starmap(slice, itertools.pairwise([0, *gaps.tolist(), len(ids)]))
        cuts = [cut(batch.take(span), sizes[span], own_framing) for span in spans]
        lengths = [length for some, _ in cuts for length in some]
        own = [chunk for _, some in cuts for chunk in some]
        header, starts = (
            next_header(entries.Upload(len(lengths) + len(layered))),
            np.cumsum(lengths) - lengths,
        )
        keys = iter(
            entries.chunk_keys(header.handle, header.sequence, header.entry.chunk_count())[len(lengths) :]
        )
        for field in heavy:
            state.chunks.add_field(field, keys, rows)
        names = [np.full(len(lengths), header.sequence), np.arange(len(lengths))]
        runs.append(np.array([ids[starts], lengths, np.add.reduceat(sizes, starts), *names]))
        if append(header, list(map(Chunk, own + layered)), 1) != 0:
            return False
    # Delays are named by positions of the old log, which must not meet those of the new one.
    state.delays = {-index: held for index, held in enumerate(state.delays.values(), 1)}
    append(header := next_header(entries.Upload(0)), [], 1)
    state.creator = header.handle
    if (
        columns := np.concatenate(runs, axis=1)
    ).size:  # records that were updated during the snapshot came late
        first_ids, counts, run_sizes, *name = columns[:, columns[0].argsort()]
        state.chunks.add_runs((header.handle, *name), first_ids.tolist(), counts.tolist(), run_sizes.tolist())
    while not replica.state.revision:  # the checkpoint is void if any entry comes between
        leftovers = [key for key in replica.state.uploads if not key.startswith(f"{header.handle:016x}-")]
        state.position, state.format = replica.state.position, max(state.format, replica.state.format)
        entry, pieces = checkpoint_of(state, restores=True)
        if append(next_header(entry), pieces, state.format) == 0:
            replica.caller.call(replica.backend.drop, leftovers)  # of restores that failed or lost
            return True
    return False
