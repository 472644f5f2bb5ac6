"""How evenly `Batch.split` deals out sequences."""

import numpy as np

from rollstore import Batch
from tests.benchmarks.measuring import Row

SEQUENCES, RANKS, DRAWS = 256, 8, 100


def run(folder, rounds):
    """The row shows the worst of the draws, since a step waits for its slowest rank."""
    found = []
    for seed in range(DRAWS):
        lengths = np.random.default_rng(seed).lognormal(6, 1, SEQUENCES).astype(int) + 1
        parts = Batch({"tokens": [np.zeros(n, np.int32) for n in lengths]}).split(RANKS, balance="tokens")
        totals = [part.lengths("tokens").sum() for part in parts]
        assert sum(totals) == lengths.sum() and sum(map(len, parts)) == SEQUENCES
        found.append((max(totals), lengths.sum() / RANKS))
    largest, mean = max(found, key=lambda pair: pair[0] / pair[1])
    work = f"Largest part of `split`: {SEQUENCES} lognormal lengths, {RANKS} ranks, worst of {DRAWS} draws"
    return [Row(work, "the mean", "tokens", [largest], [mean], 1.01, is_cost=True)]
