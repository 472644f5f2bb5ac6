"""The Hypothesis state machine. After each action, the buffer's figures must be the model's."""

import sys
from collections import Counter
from collections.abc import Callable
from random import Random

from hypothesis import strategies
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule

from rollstore.testing._model import actions, changing, mixing, rollouts, sequences
from rollstore.testing._model.choices import Focus
from rollstore.testing._model.example import Example, Pair
from rollstore.testing._scratch import Scratch

# Sensible calls depend on the state, so Hypothesis draws only a seed for each. It shrinks by removing steps.
# The range is above the constants that it gathers from loaded modules, which would make runs differ.
_SEEDS = strategies.integers(2**70, 2**71)


def _weights(example: Example) -> dict[Callable[[Example, Pair, Random], None], float]:
    """How likely each action is now, so that most calls have something to work on."""
    model, scratch, leases = example.model, example.scratch, example.focus.leases
    changes, marked = example.focus.changes, bool(model.marks)
    direct, shared = not scratch.is_remote, scratch.has_handles
    leased = sum(len(pair.leases) for pair in example.pairs)
    waiting = any(pair.writes for pair in example.pairs)
    timers = bool(model.delays or (model.open_groups and model.settings["group_timeout"]))
    return {
        actions.write: 4
        if model.waiting or model.stream == "ended"
        else 40
        if len(model.visible) < 3
        else 20,
        actions.write_patiently: direct * (10 if waiting else 5),
        actions.acquire: 8 if model.stream == "ended" else 1,
        actions.release: 2 if model.writers else 0.2,
        actions.use_writer: 1,
        actions.lease: 30 * leases,
        actions.sample: 30 * (1 - leases),
        actions.settle: 7 * leased,
        changing.get: 3 * changes,
        changing.update: 10 * changes,
        changing.empty: direct * (not waiting) * scratch.has("chunk_keys") * changes,
        changing.mark: (2 if marked else 8) * changes,
        changing.unmark: 1 if marked else 0.2 * changes,
        changing.rewind: 3 + 3 * changes if marked else changes,
        rollouts.roll_out: 30 * example.focus.rollouts,
        rollouts.reserve: 8 * example.focus.rollouts,
        rollouts.continue_later: 2 * leased * example.focus.rollouts,
        rollouts.resume_scan: 2 * example.focus.rollouts,
        actions.update_priorities: 3,
        actions.delete: 2,
        actions.requeue_set_aside: 5 if model.aside else 0.3,
        actions.reconfigure: 2 + 2 * changes,
        actions.scan: 1.5,
        sequences.scan_windows: 0.3 + 6 * example.focus.episodes,
        sequences.scan_episodes: 0.2 + 2 * example.focus.episodes,
        sequences.summary: 1,
        sequences.clear: 0.2,
        mixing.read_mixed: 0.5 + 3 * (1 - leases),
        actions.shuffle: 0.5,
        actions.compact: 2,
        actions.restore: 1 if direct else 0.3,
        actions.reopen: shared * 2.5,
        actions.restart: direct * shared * scratch.durable * 0.7,
        actions.lose_reply: direct * shared * 4,
        actions.pass_time: direct * (7 if timers or model.is_stuck else 1),
        actions.fall_silent: direct * shared * (3 if leased or waiting or model.writers else 0.3),
    }


class Findings:
    """Of all examples together."""

    calls = 0
    records_read = 0
    failure: tuple[Exception, list[str]] | None = None  # the last, with the calls that led to it


class BufferMachine(RuleBasedStateMachine):
    def __init__(self, scratch: Scratch, focus: Focus, folder: str, findings: Findings) -> None:
        super().__init__()
        self._example, self._findings = Example(scratch.__enter__(), focus, folder), findings
        self._repeats = Counter[int]()

    def _random(self, seed: int) -> Random:
        """Hypothesis likes to repeat a value, and always starts with an example that has only one."""
        self._repeats[seed] += 1
        return Random(f"{self._example.scratch.seed} {self._example.focus} {seed} {self._repeats[seed]}")

    @initialize(seed=_SEEDS)
    def create(self, seed: int) -> None:
        self._example.create(self._random(seed))

    @rule(seed=_SEEDS)
    def act(self, seed: int) -> None:
        example, rng = self._example, self._random(seed)
        pair, weights = rng.choice(example.pairs), _weights(example)
        (action,) = rng.choices(list(weights), list(weights.values()))
        pair.forget_observed()
        action(example, pair, rng)
        # Through one handle only, so that the others fall behind and must catch up.
        example.expect_stats(pair if pair in example.pairs else example.pairs[-1])

    def teardown(self) -> None:
        example, error = self._example, sys.exception()
        self._findings.calls += len(example.calls)
        self._findings.records_read += example.records_read
        if isinstance(error, Exception):
            self._findings.failure = error, example.calls
        example.scratch.__exit__(type(error), error, None)
