"""Actions on windows with padding, on whole scans of units, and on the buffer as a whole."""

from random import Random
from typing import Any

import numpy as np

from rollstore._batches.batch import Batch
from rollstore.testing._expecting import expect, expect_equal
from rollstore.testing._model import choices
from rollstore.testing._model.buffer import Model, Record
from rollstore.testing._model.comparing import Outcome, both_succeed
from rollstore.testing._model.example import Example, Pair
from rollstore.testing._model.narrowing import Narrowing
from rollstore.units import Episodes, Plan, Slices, Window

Step = tuple[Record, bool]
"""A step of a window, and whether it is real and not padding."""


class FinalReward:
    """A unit of a user's own: each step of a finished episode, with the reward of the last."""

    def plan(self) -> Plan:
        return Plan(extra={"reward": ["last"]}, finished=True)

    def assemble(self, batch: Batch, extra: Batch, rng: np.random.Generator) -> Batch:
        return batch.with_columns(final=extra["reward"][:, 0])

    def __repr__(self) -> str:
        return "FinalReward()"


def _steps_of(record: Record) -> list[Record]:
    return record.episode.steps if record.episode else [record]


def _ends(record: Record) -> bool:
    return not record.episode or (record.episode.finished and record is record.episode.steps[-1])


def _step_at(model: Model, anchor: Record, offset: int, pad: Any) -> Step | None:
    """None if the anchor cannot have a window with this offset."""
    steps, step = _steps_of(anchor), anchor
    for _ in range(abs(offset)):
        index = steps.index(step) + (1 if offset > 0 else -1)
        if index < 0 or (offset > 0 and _ends(step)):
            return (step, False) if pad or index < 0 else None
        if index == len(steps) or steps[index] not in model.visible:
            return (step, False) if pad == "always" else None
        step = steps[index]
    return step, True


def _windows(
    model: Model, narrowing: Narrowing, offsets: list[int], stride: int, pad: Any
) -> dict[Record, list[Step]]:
    found = {}
    for anchor in filter(narrowing.matches, model.visible):
        steps = [step for offset in offsets if (step := _step_at(model, anchor, offset, pad))]
        if len(steps) == len(offsets) and _steps_of(anchor).index(anchor) % stride == 0:
            found[anchor] = steps
    return found


def _scan(example: Example, pair: Pair, narrowing: Narrowing, unit: Any) -> list[Batch] | None:
    """None if the buffer and the model both refuse it."""
    real = example.read(pair.buffer, pair.label, None, "scan", batch_size=3, unit=unit, **narrowing.keywords)
    return list(real.value) if both_succeed(real, Outcome(narrowing.check, example.model)) else None


def _joined(batches: list[Batch], part: Any) -> list[Any]:
    return [row for batch in batches for row in part(batch).tolist()]


def _some_filter(example: Example, rng: Random) -> Narrowing:
    return Narrowing(where=example.some_narrowing(rng, may_view=False).where)


def scan_windows(example: Example, pair: Pair, rng: Random) -> None:
    """And write a priority back to each of their steps."""
    model, narrowing = example.model, _some_filter(example, rng)
    # A stride counts anew after a step that had left, and the model does not know when each one left.
    none_has_left = all(model.stored(_steps_of(each)) == _steps_of(each) for each in model.records)
    stride = rng.choice([1, 2]) if none_has_left else 1
    pad: Any = rng.choice([False, True, True, "always"])
    length, before = rng.randint(1, 3), rng.randint(0, 2)
    unit: Any = Slices(length, stride, pad, burn_in=before)
    offsets = rewards = list(range(-before, length))
    if rng.random() < 0.5:
        offsets, rewards = sorted({-before, length}), [length]
        unit = Window({"next_obs": [-before], "reward": rewards}, stride, pad)
    if (batches := _scan(example, pair, narrowing, unit)) is None:
        return
    windows = _windows(model, narrowing, offsets, stride, pad)
    ids = [[step.id if real else -1 for step, real in steps] for steps in windows.values()]
    expect_equal("batch.ids", _joined(batches, lambda batch: batch.ids), [anchor.id for anchor in windows])
    expect_equal("batch.step_ids", _joined(batches, lambda batch: batch.step_ids), ids)
    shown = [steps[-len(rewards) :] for steps in windows.values()]
    expected = [[float(step.data["reward"]) for step, _ in steps] for steps in shown]
    expect_equal("the rewards", _joined(batches, lambda batch: batch["reward"]), expected)
    real = [[is_real for _, is_real in steps] for steps in shown]
    expect_equal("the mask of the rewards", _joined(batches, lambda batch: batch.mask("reward")), real)
    if batches:
        step_ids, mask = batches[0].step_ids, batches[0].mask()
        priorities = np.where(mask, np.reshape(choices.priorities(rng, mask.size), mask.shape), np.nan)
        listed = step_ids[mask].tolist(), priorities[mask].tolist()
        written = example.call(pair, "update_priorities", step_ids, priorities)
        example.agree(written, lambda: model.update_priorities(pair.client, *listed))


def scan_episodes(example: Example, pair: Pair, rng: Random) -> None:
    model, narrowing = example.model, _some_filter(example, rng)
    if (batches := _scan(example, pair, narrowing, Episodes())) is None:
        return
    whole = [
        [step.id for step in steps]
        for record in model.visible
        if record.episode and record is (steps := record.episode.steps)[0] and record.episode.finished
        if all(step in model.visible for step in steps) and narrowing.matches(*steps)
    ]
    found = [unit.ids.tolist() for batch in batches for unit in batch.units()]
    expect_equal("the scanned episodes", found, whole)
    finals = {}
    for anchor in filter(narrowing.matches, model.visible):
        last = [step for step in _steps_of(anchor) if step in model.records + model.kept][-1]
        if _ends(last):
            finals[anchor.id] = float((last if last in model.visible else anchor).data["reward"])
    batches = _scan(example, pair, narrowing, FinalReward()) or []
    given = _joined(batches, lambda batch: batch.ids), _joined(batches, lambda batch: batch["final"])
    expect_equal("the final rewards by id", dict(zip(*given, strict=True)), finals)


def summary(example: Example, pair: Pair, rng: Random) -> None:
    narrowing = _some_filter(example, rng)
    real = example.call(pair, "summary", "reward", **narrowing.keywords)
    if both_succeed(real, Outcome(narrowing.check, example.model)):
        rewards = np.array([r.data["reward"] for r in example.model.visible if narrowing.matches(r)], float)
        expect_equal("the count of the summary", real.value["count"], len(rewards))
        for name in ("mean", "std", "min", "max") if len(rewards) else ():
            got, expected = real.value[name], getattr(rewards, name)()
            expect(bool(np.isclose(got, expected)), f"the {name}: expected {expected}, got {got}")


def clear(example: Example, pair: Pair, rng: Random) -> None:
    ids = [record.id for record in example.model.records]
    example.agree(example.call(pair, "clear"), lambda: example.model.delete(ids))
