"""The processes that make a rollout ready for the trainer. Each adds its fields to the same record."""

import contextlib
import itertools
from pathlib import Path

import numpy as np
import torch

from rollstore import Buffer, EndOfStream
from rollstore.strategies import Sorted
from rollstore.units import Groups
from rollstore_contrib.demo.llm import _checkpoints as checkpoints
from rollstore_contrib.demo.llm._evidence import wait_to_be_killed
from rollstore_contrib.demo.llm._model import LanguageModel
from rollstore_contrib.demo.llm._task import GROUP_SIZE

TASKS_AT_ONCE = 4


def roll_out(
    rollouts: Buffer, tasks: Buffer, model_name: str, folder: Path, seed: int, last_round: int | None
) -> None:
    model = LanguageModel(model_name)
    torch.manual_seed(seed)
    with contextlib.suppress(EndOfStream):
        for round_number in itertools.count():
            # Room first: a worker that is ahead of the trainer then waits before it picks its weights.
            with (
                rollouts.reserve(TASKS_AT_ONCE * GROUP_SIZE) as room,
                tasks.lease(TASKS_AT_ONCE, strategy=Sorted("level")) as lease,
            ):
                batch, checkpoint = lease.batch, checkpoints.load(folder)
                model.load(checkpoint["weights"])
                groups = model.generate(batch["prompt"], batch["level"].tolist(), GROUP_SIZE)
                # A few at a time, as an inference server would finish them.
                for member, answers in enumerate(zip(*groups, strict=True)):
                    if round_number == last_round and member == GROUP_SIZE // 2:
                        wait_to_be_killed(folder, "rollout-0", unfinished=member * len(batch))
                    room.write(
                        [
                            each | {"words": words}
                            for each, words in zip(answers, batch["words"], strict=True)
                        ],
                        group=batch.ids,
                        group_size=GROUP_SIZE,
                        attempt=batch.uses,
                        version=checkpoint["step"],
                    )


def add_reference_logprobs(rollouts: Buffer, model_name: str) -> None:
    model = LanguageModel(model_name)
    with contextlib.suppress(EndOfStream), torch.no_grad():
        while True:
            lease = rollouts.lease(2, unit=Groups(varied="reward"), subscription="reference")
            ends = lease.batch.lengths("logprobs").cumsum()
            lease.ack(update={"reference": np.split(model.logprobs(lease.batch).numpy(), ends[:-1])})
