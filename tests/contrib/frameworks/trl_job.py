"""Runs a TRL user's training script on a machine without a GPU.

The trainer, its data loader, checkpoints and rollout worker are TRL's. Generation, the transfer of weights
and the loss are replaced, since they need vLLM and a CUDA attention kernel.
"""

import functools
import json
import os
import runpy
import secrets
import signal
import sys
import time
from pathlib import Path
from unittest import mock

from datasets import Dataset
from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast, Qwen2Config, Qwen2ForCausalLM, TrainerCallback
from trl import AsyncGRPOConfig
from trl.trainer import async_grpo_trainer as theirs

import rollstore
from rollstore_contrib.frameworks.trl import AsyncGRPOTrainer

PROMPTS, GENERATIONS, DROPPED = 30, 4, (2, 7, 16)


def tokenizer():
    words = Tokenizer(models.WordLevel({"<end>": 0, "<unknown>": 1}, unk_token="<unknown>"))
    made = PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<end>")
    made.chat_template = "{% for message in messages %}{{ message['content'] }}<end>{% endfor %}"
    return made


class Loop(theirs.AsyncRolloutLoop):
    """A rollout's tokens are its prompt's number, a random name, and the version that made it."""

    async def _init_kv_cap(self):
        pass

    async def _control_loop(self, stop_event):
        pass

    async def generate_one(self, prompt, tools, group_id=0):
        number, name = int(prompt[0]["content"]), secrets.randbelow(2**40)
        turn = theirs.TurnRecord([number], [name, self.model_version, 0], [-1.0] * 3)
        reward = 0.0 if number in DROPPED else name / 2**40
        return theirs.Rollout([{"role": "assistant", "content": ""}], turn.output_ids, [turn], reward=reward)


class Trainer(AsyncGRPOTrainer):
    loop_cls = Loop

    def compute_loss(self, model, inputs, **_):
        tokens, positions = inputs["input_ids"][0].tolist(), inputs["position_ids"][0].tolist()
        samples = []
        for token, position in zip(tokens, positions, strict=True):
            if position == 0:
                number = token
            elif position == 1:
                name = token
            elif position == 2:
                samples.append([number, name, token])
        with open(self.log_file, "a") as file:
            print(json.dumps([self.state.global_step + 1, self.model_version, samples]), file=file)
        return sum(parameter.square().sum() for parameter in model.parameters())


class Killer(TrainerCallback):
    def __init__(self, step):
        self.step = step

    def on_step_end(self, args, state, control, **_):
        time.sleep(0.1)  # so that the worker runs ahead, as it does beside a real model
        if state.global_step == self.step:
            buffer = rollstore.open(Path(args.output_dir, "rollouts.db"), name="trl")
            while buffer.stats()["max_version"] <= state.global_step // args.weight_sync_steps:
                time.sleep(0.05)  # until the latest weights have made a rollout
            os.kill(os.getpid(), signal.SIGKILL)


def reward(completions, **_):
    return [0.0] * len(completions)  # TRL adds the rollout's own


def names_for_the_script(folder):
    config = AsyncGRPOConfig(
        str(folder),
        use_cpu=True,
        bf16=False,
        report_to="none",
        num_train_epochs=0.25,  # so that the worker does not run ahead into a second epoch
        num_generations=GENERATIONS,
        token_budget=13,  # three samples, so batches cut through groups
        gradient_accumulation_steps=2,
        max_staleness=6,
        weight_sync_steps=2,
        save_steps=4,
        vllm_server_base_url="http://127.0.0.1:9",  # never called
    )
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1, "num_key_value_heads": 1}
    model = Qwen2ForCausalLM(Qwen2Config(vocab_size=2, num_hidden_layers=1, **sizes))
    data = Dataset.from_dict({"prompt": [[{"role": "user", "content": str(n)}] for n in range(4 * PROMPTS)]})
    return {"model": model, "reward": reward, "config": config, "prompts": data}


def run_script(script, folder, killed_at=None):
    trainer = functools.partial(Trainer, processing_class=tokenizer(), callbacks=[Killer(killed_at)])
    with (
        mock.patch.multiple(
            theirs, WeightTransferClient=mock.Mock(), get_peak_flops_per_device=lambda *_: None
        ),
        mock.patch("rollstore_contrib.frameworks.trl.AsyncGRPOTrainer", trainer),
    ):
        runpy.run_path(script, names_for_the_script(folder))


if __name__ == "__main__":
    script, folder, Trainer.log_file, killed_at = sys.argv[1:]
    run_script(script, folder, int(killed_at))
