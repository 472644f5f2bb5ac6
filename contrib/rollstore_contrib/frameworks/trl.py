"""TRL 1.20's `AsyncGRPOTrainer`, with a rollout queue that resumes with the trainer's checkpoint."""

import json
import logging
import secrets
from collections.abc import Callable
from pathlib import Path
from typing import Any

from transformers import TrainerCallback
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR
from trl.trainer import async_grpo_trainer

from rollstore import ConfigError
from rollstore_contrib.frameworks._buffers import Target, go_back, keep_marks, open_own
from rollstore_contrib.frameworks._trl_queue import NUMBER, TOKENS, LoopMaker, RolloutQueue

__all__ = ["AsyncGRPOTrainer"]

_STATE_FILE = "rollstore_state.json"
_logger = logging.getLogger("rollstore")


class _AtTheStart(TrainerCallback):  # type: ignore[misc]
    def __init__(self, action: Callable[[], None]) -> None:
        self._action = action

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        self._action()


class AsyncGRPOTrainer(async_grpo_trainer.AsyncGRPOTrainer):  # type: ignore[misc]
    """Takes TRL's arguments, and `buffer`: a URL, a path or a mapping of settings.

    The default is `rollouts.db` in `output_dir`. Only the main process and its rollout worker open it.
    """

    loop_cls: Any
    model_version: int
    _trained_groups: set[int]
    _dropped_groups: set[int]

    def __init__(self, *args: Any, buffer: Target | None = None, **kwargs: Any) -> None:
        self.loop_cls = self._loop_maker = LoopMaker(self.loop_cls)
        super().__init__(*args, **kwargs)
        self._resumed_from: str | None = None
        self._marks: list[str] = []  # of the last two checkpoints
        self._counted_before: set[int] = set()
        if not self.accelerator.is_main_process:
            return
        if buffer is None:
            Path(self.args.output_dir).mkdir(parents=True, exist_ok=True)
            buffer = Path(self.args.output_dir, "rollouts.db")
        self._buffer = self._loop_maker.buffer = open_own(buffer, "trl", [NUMBER])
        if self._buffer.sharing in ("private", "process"):
            self._buffer.close()
            raise ConfigError(
                f"TRL's rollout worker is another process, which cannot open {self._buffer!r}: use SQLite, a "
                "database server or wrap_in_ray"
            )
        self.rollout_queue = RolloutQueue(self._buffer, lambda: self.model_version)
        # First, because TRL's own callback starts the worker.
        self.callback_handler.callbacks.insert(0, _AtTheStart(self._restore))

    def get_train_dataloader(self) -> Any:
        loader = super().get_train_dataloader()
        if self.accelerator.is_main_process:
            collate = loader.base_dataloader.collate_fn

            def end_batch(rows: Any) -> Any:
                self.rollout_queue.end_batch()
                return collate(rows)

            loader.base_dataloader.collate_fn = end_batch
        return loader

    def training_step(self, model: Any, inputs: Any, num_items_in_batch: Any) -> Any:
        loss = super().training_step(model, inputs, num_items_in_batch)
        if self.accelerator.is_main_process:
            self.rollout_queue.ack_batch()
            self._trained_groups -= self._counted_before
            self._dropped_groups -= self._counted_before
        return loss

    def _inner_training_loop(self, *args: Any, **kwargs: Any) -> Any:
        self._resumed_from = kwargs.get("resume_from_checkpoint")
        return super()._inner_training_loop(*args, **kwargs)

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        if not self.accelerator.is_main_process:
            super()._save_checkpoint(model, trial)
            return
        folder = Path(self._get_output_dir(trial=trial), f"{PREFIX_CHECKPOINT_DIR}-{self.state.global_step}")
        mark, rollouts = f"{folder.name}-{secrets.token_hex(4)}", self.rollout_queue
        self._buffer.mark(mark)
        state = {
            "mark": mark,
            "model_version": self.model_version,
            "trained": sorted(rollouts.first_prompt + group for group in self._trained_groups),
            "dropped": sorted(rollouts.first_prompt + group for group in self._dropped_groups),
            "seen": sorted(rollouts.seen),
            "read_at": list(rollouts.read_at.items()),
        }
        folder.mkdir(parents=True, exist_ok=True)
        (folder / _STATE_FILE).write_text(json.dumps(state))
        super()._save_checkpoint(model, trial)
        self._marks = [*self._marks[-1:], mark]
        keep_marks(self._buffer, self._marks)

    def _restore(self) -> None:
        file = self._resumed_from and Path(self._resumed_from, _STATE_FILE)
        state = json.loads(file.read_text()) if file and file.exists() else {}
        rollouts, first = self.rollout_queue, self._groups_before_resume
        rollouts.first_prompt = first
        found = go_back(self._buffer, state.get("mark"), state.get("model_version", 0), NUMBER)
        self._marks = [state["mark"]] if found else []
        if not found:
            if self._resumed_from:
                _logger.warning(
                    "%r has no mark for %s, so its rollouts are generated again",
                    self._buffer,
                    self._resumed_from,
                )
            return
        # TRL counts a new version as it starts. If the worker had these very weights, that would only make
        # every stored rollout one version staler.
        was_synced = self.state.global_step % self.args.weight_sync_steps == 0
        self.model_version = state["model_version"] - was_synced
        self._trained_groups.update(number - first for number in state["trained"] if number >= first)
        self._dropped_groups.update(number - first for number in state["dropped"] if number >= first)
        rollouts.seen = {number for number in state["seen"] if number >= first}
        rollouts.read_at = dict(state["read_at"])
        waiting = set()
        for batch in self._buffer.scan(256, fields=[NUMBER, TOKENS]):
            waiting.update(batch[NUMBER].tolist())
            self._loop_maker.waiting_tokens += sum(len(record.get(TOKENS, ())) for record in batch.records())
        self._loop_maker.done = rollouts.seen | waiting
        # The rest of a group that was partly trained on. TRL has counted it already.
        self._counted_before = {number - first for number in waiting if number < first}
