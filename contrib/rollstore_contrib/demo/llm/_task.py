"""The task, which is to repeat some words, and the worker that rewards it. A level is a number of words."""

import contextlib
from typing import Any

import numpy as np

from rollstore import Buffer, EndOfStream
from rollstore.units import Groups

LEVELS = (1, 2, 3, 4)
GROUP_SIZE = 8
WORDS = (  # noqa: SIM905 (a list would take a line for each)
    "apple bird boat book bread chair cloud coat dog door egg fire fish glass gold grass hand horse house "
    "ice king lake leaf light map milk moon night paper rain river road rock salt ship snow star stone sun "
    "table tea train tree wall water wind window wolf"
).split()


def make_tasks(count: int, seed: int) -> list[dict[str, Any]]:
    """Equally many of each level, with the levels in turn."""
    rng, tasks = np.random.default_rng(seed), []
    for level in np.resize(LEVELS, count).tolist():
        words = " ".join(rng.choice(WORDS, level, replace=False))
        tasks.append({"prompt": f"I say {words}. You say", "words": words, "level": level})
    return tasks


def grade(answer: str, words: str) -> float:
    """The share of the words that the answer has in their place."""
    wanted = words.split()
    return sum(said == word for said, word in zip(answer.split(), wanted, strict=False)) / len(wanted)


def add_rewards(rollouts: Buffer) -> None:
    with contextlib.suppress(EndOfStream):
        while True:
            lease = rollouts.lease(1, unit=Groups(), subscription="reward", fields=["answer", "words"])
            lease.ack(update={"reward": list(map(grade, lease.batch["answer"], lease.batch["words"]))})
