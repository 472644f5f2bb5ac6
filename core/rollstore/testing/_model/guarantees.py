"""Runs the state machine with each focus."""

import tempfile
from typing import Any

from rollstore.testing._expecting import Broken, NotApplicable, describe, expect
from rollstore.testing._model import choices
from rollstore.testing._scratch import Scratch

_CALLS_SHOWN = 60


def _explore(scratch: Scratch, focus: choices.Focus) -> str:
    if scratch.shards > 1:
        raise NotApplicable("the model is of one buffer, and order and capacity hold only within a shard")
    import hypothesis
    from hypothesis.stateful import run_state_machine_as_test

    from rollstore.testing._model.machine import BufferMachine, Findings

    findings = Findings()
    examples, steps = (scratch.amount(1, 10), 200) if scratch.is_remote else (scratch.amount(2, 60), 70)
    phases = hypothesis.Phase
    settings = hypothesis.settings(
        max_examples=examples,
        stateful_step_count=steps,
        phases=[phases.generate, phases.shrink] if scratch.deep else [phases.generate],
        database=None,
        deadline=None,
        suppress_health_check=list(hypothesis.HealthCheck),
        report_multiple_bugs=False,
        verbosity=hypothesis.Verbosity.quiet,
    )
    with tempfile.TemporaryDirectory() as folder:
        machine: Any = hypothesis.seed(scratch.seed)(lambda: BufferMachine(scratch, focus, folder, findings))
        try:
            run_state_machine_as_test(machine, settings=settings)
        except Exception:
            if not findings.failure:
                raise
    if findings.failure:  # even if Hypothesis could not make it happen again
        error, calls = findings.failure
        skipped = len(calls) - _CALLS_SHOWN - 1
        shown = [calls[0], f"# {skipped} more", *calls[-_CALLS_SHOWN:]] if skipped > 0 else calls
        raise Broken("\n    ".join([f"{describe(error)}\nafter these calls:", *shown]))
    expect(findings.records_read, "no example read a record, so nothing was tested")
    return f"{findings.calls:,} calls"


def model_queue(scratch: Scratch) -> str:
    """Leases, subscriptions, retries and the end of the stream match the model."""
    return _explore(scratch, choices.QUEUE)


def model_replay(scratch: Scratch) -> str:
    """Strategies, priorities, eviction and flow control match the model."""
    return _explore(scratch, choices.REPLAY)


def model_groups(scratch: Scratch) -> str:
    """Groups from several writers, versions and timeouts match the model."""
    return _explore(scratch, choices.GROUPS)


def model_episodes(scratch: Scratch) -> str:
    """Episodes, n-step returns and slices match the model."""
    return _explore(scratch, choices.EPISODES)


def model_changes(scratch: Scratch) -> str:
    """Updates, waiting for fields, filters, views, marks and rewinds match the model."""
    return _explore(scratch, choices.CHANGES)


def model_rollouts(scratch: Scratch) -> str:
    """Attempts, reserved room, short and uniform groups, budgets and curricula match the model."""
    return _explore(scratch, choices.ROLLOUTS)


GUARANTEES = [model_queue, model_replay, model_groups, model_episodes, model_changes, model_rollouts]
