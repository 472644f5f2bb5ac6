"""What the processes note in files, so that the demo can kill them at a bad moment and check the outcome."""

import json
import threading
from pathlib import Path
from typing import Any

from rollstore import Batch


def wait_to_be_killed(folder: Path, role: str, unfinished: int = 0) -> None:
    """`unfinished` is how many records it leaves behind in incomplete groups."""
    (folder / f"{role}.unfinished").write_text(str(unfinished))
    (folder / f"{role}.waits").touch()
    threading.Event().wait()


def waits_to_be_killed(folder: Path, role: str) -> bool:
    return (folder / f"{role}.waits").exists()


def note_step(folder: Path, rank: int, step: int, part: Batch) -> None:
    noted = {"rank": rank, "step": step, "ids": part.ids.tolist(), "tasks": part.groups.tolist()}
    with open(folder / f"rank-{rank}.jsonl", "a") as file:
        print(json.dumps(noted | {"tokens": part.packed("tokens")[0].tolist()}), file=file)


def audit(folder: Path, tasks: int, group_size: int, dropped: dict[str, int]) -> dict[str, Any]:
    """Each rollout must be in exactly one step that counts, or be counted as dropped."""
    lines = (line for file in folder.glob("rank-*.jsonl") for line in file.read_text().splitlines())
    last: dict[tuple[int, int], dict[str, Any]] = {}
    repeated, changed = set(), set()
    for part in map(json.loads, lines):
        if (earlier := last.get(key := (part["step"], part["rank"]))) is not None:
            repeated.add(part["step"])
            changed.update([part["step"]] if earlier != part else [])
        last[key] = part
    trained = [task for part in last.values() for task in part["tasks"]]
    generated = tasks * group_size + sum(int(file.read_text()) for file in folder.glob("*.unfinished"))
    return {
        "steps": len({step for step, _ in last}),
        "generated": generated,
        "trained": len(trained),
        "dropped": {reason: count for reason, count in dropped.items() if count},
        "lost": generated - len(trained) - sum(dropped.values()),
        "trained_twice": len(trained) - len(set(trained)) * group_size,
        "repeated_steps": sorted(repeated),
        "changed_steps": sorted(changed),
        "tokens_by_rank": [sum(len(p["tokens"]) for p in last.values() if p["rank"] == r) for r in (0, 1)],
    }
