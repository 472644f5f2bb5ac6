"""A causal language model from Hugging Face, of which only the biases and norms are trained."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import transformers

from rollstore import Batch


class LanguageModel:
    def __init__(self, name: str) -> None:
        torch.set_num_threads(1)  # each role has a process of its own
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        self._tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
        self._tokenizer.pad_token = self._tokenizer.eos_token
        self._model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()
        for weights in self._model.parameters():
            weights.requires_grad_(weights.ndim == 1)
        self.trained = {name: each for name, each in self._model.named_parameters() if each.requires_grad}

    @property
    def modules(self) -> list[str]:
        """What takes long to import, which the library does only on demand."""
        kinds = (transformers.AutoTokenizer, transformers.AutoModel, type(self._tokenizer), type(self._model))
        return [kind.__module__ for kind in kinds]

    def load(self, weights: dict[str, Any]) -> None:
        self._model.load_state_dict(weights, strict=False)

    def generate(self, prompts: list[str], lengths: Sequence[int], each: int) -> list[list[dict[str, Any]]]:
        """For each prompt, that many answers of its length in tokens."""
        given = self._tokenizer(prompts, return_tensors="pt", padding=True)
        answers, logprobs = (
            part.view(len(prompts), each, -1) for part in self._sample(given, max(lengths), each)
        )
        groups = []
        for index, length in enumerate(lengths):
            prompt = given.input_ids[index][given.attention_mask[index].bool()]
            groups.append(
                [
                    {
                        "tokens": torch.cat([prompt, answer]).int().numpy(),
                        "logprobs": own.numpy(),
                        "answer": self._tokenizer.decode(answer),
                    }
                    for answer, own in zip(
                        answers[index, :, :length], logprobs[index, :, :length], strict=True
                    )
                ]
            )
        return groups

    def _sample(self, given: Any, length: int, each: int) -> tuple[Any, Any]:
        """Unlike the library's `generate`, it runs a prompt once for all of its answers."""
        tokens, mask, cache = given.input_ids, given.attention_mask, None
        drawn, logprobs = list[Any](), list[Any]()
        for _ in range(length):
            positions = (mask.cumsum(1) - 1).clamp(min=0)[:, -tokens.shape[1] :]
            with torch.no_grad():
                output = self._model(
                    tokens, attention_mask=mask, position_ids=positions, cache=cache, logits_to_keep=1
                )
            scores, cache = output.logits[:, -1].log_softmax(-1), output.cache
            if not drawn:
                cache.batch_repeat_interleave(each)
                scores, mask = scores.repeat_interleave(each, 0), mask.repeat_interleave(each, 0)
            tokens = torch.multinomial(scores.exp(), 1)
            mask = torch.cat([mask, torch.ones_like(tokens)], 1)
            drawn.append(tokens)
            logprobs.append(scores.gather(1, tokens))
        return torch.cat(drawn, 1), torch.cat(logprobs, 1)

    def logprobs(self, batch: Batch) -> Any:
        """Of the answers' tokens, end to end. The records go through the model as one unpadded row."""
        values, offsets = batch.packed("tokens")
        tokens = torch.as_tensor(values).long()
        owners = torch.as_tensor(np.repeat(np.arange(len(batch)), np.diff(offsets)))
        positions = torch.arange(len(tokens)) - torch.as_tensor(offsets)[owners]
        sees = (owners[:, None] == owners).tril()
        mask = torch.zeros(sees.shape).masked_fill(~sees, -torch.inf)
        hidden = self._model.base_model(
            tokens[None], position_ids=positions[None], attention_mask=mask[None, None], use_cache=False
        ).last_hidden_state[0]
        prompt_lengths = torch.as_tensor(batch.lengths("tokens") - batch.lengths("logprobs"))
        (answers,) = torch.where(positions >= prompt_lengths[owners])
        scores = self._model.get_output_embeddings()(hidden[answers - 1]).log_softmax(-1)
        return scores.gather(1, tokens[answers, None])[:, 0]
