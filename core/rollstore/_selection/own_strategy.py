"""Runs a user's strategy, and checks what it returns."""

import numpy as np

from rollstore._base.errors import ConfigError
from rollstore._format.state.records import shown_versions
from rollstore._selection.picking import BuiltInStrategy, Picks, Source
from rollstore.strategies import Candidates, Strategy


class OwnStrategy(BuiltInStrategy):
    def __init__(self, strategy: Strategy) -> None:
        self.strategy = strategy

    def _pick(self, source: Source, n: int) -> Picks:
        selection, records = source.selection, source.selection.records
        anchors = records.table.living()
        anchors = anchors[selection.eligible(anchors)]
        versions = shown_versions(selection.combine(records.version, anchors, np.minimum))
        arrays = (records.table.ids[anchors], source.priorities(anchors), versions, source.uses(anchors))
        for array in arrays:
            array.flags.writeable = False
        picks = np.asarray(self.strategy.pick(Candidates(*arrays), n, source.rng))
        name = type(self.strategy).__name__
        if not picks.size:
            return Picks(anchors[:0])
        valid = (
            picks.ndim == 1 and picks.dtype.kind in "iu" and 0 <= picks.min() <= picks.max() < len(anchors)
        )
        if not valid or len(picks) > n:
            raise ConfigError(
                f"{name}.pick must return up to {n} indices below {len(anchors)}, got {picks!r}"
            )
        rows, times = np.unique(anchors[picks], return_counts=True)
        if source.distinct and times.max() > 1:
            raise ConfigError(f"{name}.pick returned a candidate twice, which a lease does not allow")
        if source.allowance is not None and (times > source.allowance(rows)).any():
            raise ConfigError(f"{name}.pick returned a candidate more often than max_uses allows")
        return Picks(anchors[picks])
