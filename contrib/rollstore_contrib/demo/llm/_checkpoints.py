"""The trainer's checkpoint, from which the rollout workers also take their weights."""

from pathlib import Path
from typing import Any

import torch


def load(folder: Path) -> dict[str, Any]:
    """Before the first checkpoint, the weights are those of the model as it was published."""
    file = folder / "checkpoint.pt"
    return torch.load(file) if file.exists() else {"step": 0, "weights": {}}


def save(folder: Path, step: int, weights: dict[str, Any], optimizer: dict[str, Any]) -> None:
    torch.save({"step": step, "weights": weights, "optimizer": optimizer}, folder / "draft.pt")
    (folder / "draft.pt").replace(folder / "checkpoint.pt")
