"""Starts a buffer in storage from a snapshot."""

from collections.abc import Callable

import numpy as np

from rollstore._engine.compaction import checkpoint_of
from rollstore._engine.replica import NextHeader, Replica
from rollstore._format import entries
from rollstore._format.snapshot import Snapshot
from rollstore._format.state.state import Outcome
from rollstore._payloads.chunking import chunk_lengths, split
from rollstore._storage.chunk import Chunk

Append = Callable[[entries.Header, list[Chunk], int], Outcome]
"""Appends in at least the given format."""


def upload(replica: Replica, snapshot: Snapshot, next_header: NextHeader, append: Append) -> bool:
    """The buffer comes into being with the last entry, so a restore that fails can be run again."""
    state = snapshot.state
    for rows, batch in snapshot.parts():
        ids, sizes = state.records.table.ids[rows], state.records.size[rows]
        runs = np.split(sizes, np.flatnonzero(np.diff(ids) != 1) + 1)  # a chunk holds consecutive ids
        lengths = [length for run in runs for length in chunk_lengths(len(run), run)]
        header, starts = next_header(entries.Upload(len(lengths))), np.cumsum(lengths) - lengths
        name = (header.handle, header.sequence, np.arange(len(lengths)))
        state.chunks.add_runs(name, ids[starts].tolist(), lengths, np.add.reduceat(sizes, starts).tolist())
        if append(header, [Chunk(part) for part in split(batch, lengths)], 1) != 0:
            return False
    # Delays are named by positions of the old log, which must not meet those of the new one.
    state.delays = {-index: held for index, held in enumerate(state.delays.values(), 1)}
    append(header := next_header(entries.Upload(0)), [], 1)
    state.creator = header.handle
    while not replica.state.revision:  # the checkpoint is void if any entry comes between
        leftovers = [key for key in replica.state.uploads if not key.startswith(f"{header.handle:016x}-")]
        state.position, state.format = replica.state.position, max(state.format, replica.state.format)
        entry, pieces = checkpoint_of(state, restores=True)
        if append(next_header(entry), pieces, state.format) == 0:
            replica.caller.call(replica.backend.drop, leftovers)  # of restores that failed or lost
            return True
    return False
