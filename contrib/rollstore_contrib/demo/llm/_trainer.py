"""GRPO on two ranks. Rank 0 holds the lease and the marks, and deals each step out by tokens."""

import os
import socket
import sys
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from rollstore import Batch, Buffer, EndOfStream, Lease
from rollstore.units import Groups
from rollstore_contrib.demo.llm import _checkpoints as checkpoints
from rollstore_contrib.demo.llm._evidence import note_step, wait_to_be_killed
from rollstore_contrib.demo.llm._model import LanguageModel

RANKS = 2
MOST_GROUPS, STEP_BUDGET, MICROBATCH_BUDGET = 8, {"tokens": 512}, {"tokens": 192}
STEPS_BETWEEN_CHECKPOINTS, MAX_STALENESS = 2, 6
LEARNING_RATE, CLIP, KL_WEIGHT = 2e-3, 0.2, 0.01


def train(
    rollouts: Buffer, rank: int, model_name: str, folder: Path, meeting: str, last_step: int | None
) -> None:
    model, checkpoint = LanguageModel(model_name), checkpoints.load(folder)
    model.load(checkpoint["weights"])
    optimizer = torch.optim.Adam(model.trained.values(), LEARNING_RATE)
    if step := checkpoint["step"]:
        optimizer.load_state_dict(checkpoint["optimizer"])
    os.environ["GLOO_SOCKET_IFNAME"] = socket.if_indextoname(1)  # loopback
    dist.init_process_group("gloo", (folder / meeting).as_uri(), world_size=RANKS, rank=rank)
    if rank == 0:
        rollouts.rewind(f"step-{step}", "trainer", max_version=step)
    while True:
        lease = _next_lease(rollouts, step) if rank == 0 else None
        if (part := _own_part(lease)) is None:
            break
        _learn(model, optimizer, part)
        step += 1
        note_step(folder, rank, step, part)
        if lease is not None:
            lease.ack()
            _show(step, lease.batch)
        if step == last_step:
            wait_to_be_killed(folder, f"rank-{rank}")
        if rank == 0 and step % STEPS_BETWEEN_CHECKPOINTS == 0:
            rollouts.mark(f"step-{step}", "trainer")
            checkpoints.save(folder, step, model.trained, optimizer.state_dict())
            rollouts.unmark(f"step-{step - STEPS_BETWEEN_CHECKPOINTS}")
    if rank == 0:
        checkpoints.save(folder, step, model.trained, optimizer.state_dict())
    dist.destroy_process_group()


def _next_lease(rollouts: Buffer, step: int) -> Lease | None:
    try:
        return rollouts.lease(
            MOST_GROUPS,
            unit=Groups(varied="reward"),
            budget=STEP_BUDGET,
            subscription="trainer",
            min_version=step - MAX_STALENESS,
        )
    except EndOfStream:
        return None


def _parts(batch: Batch) -> list[Batch]:
    rewards = [group["reward"] for group in batch.units()]
    advantages = np.concatenate([(own - own.mean()) / own.std() for own in rewards])
    return batch.with_columns(advantage=advantages).split(RANKS, balance="tokens", whole_units=False)


def _own_part(lease: Lease | None) -> Batch | None:
    received: list[Batch | None] = [None]
    dist.scatter_object_list(received, [None] * RANKS if lease is None else _parts(lease.batch), src=0)
    return received[0]


def _learn(model: LanguageModel, optimizer: Any, part: Batch) -> None:
    for weights in model.trained.values():
        weights.grad = torch.zeros_like(weights)
    for piece in part.microbatches(MICROBATCH_BUDGET):
        _loss(model, piece).backward()
    gradients = [weights.grad for weights in model.trained.values()]
    for gradient in gradients:
        dist.all_reduce(gradient)
    torch.nn.utils.clip_grad_norm_(model.trained.values(), 1.0)
    optimizer.step()


def _loss(model: LanguageModel, piece: Batch) -> Any:
    logprobs = model.logprobs(piece)
    old, reference = (torch.as_tensor(piece.packed(name)[0]) for name in ("logprobs", "reference"))
    advantages = torch.as_tensor(np.repeat(piece["advantage"], piece.lengths("logprobs")))
    ratios, gaps = (logprobs - old).exp(), reference - logprobs
    gains = torch.minimum(ratios * advantages, ratios.clamp(1 - CLIP, 1 + CLIP) * advantages)
    return (KL_WEIGHT * (gaps.exp() - gaps - 1) - gains).sum()


def _show(step: int, batch: Batch) -> None:
    print(
        f"step {step:2}: {len(batch.units())} groups, {batch.lengths('tokens').sum()} tokens, "
        f"{batch.lengths('logprobs').mean():.1f} words, reward {batch['reward'].mean():.2f}, "
        f"weights of step {batch.versions.min()}",
        file=sys.stderr,
    )
