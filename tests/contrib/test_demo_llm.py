import json
import subprocess
import sys

import numpy as np
import pytest
from typer.testing import CliRunner

from rollstore import Batch
from rollstore._cli import build_app
from rollstore_contrib.demo.llm._evidence import audit, note_step
from rollstore_contrib.demo.llm._task import WORDS, grade


@pytest.fixture(scope="module")
def tiny_model(tmp_path_factory):
    """Untrained, and with so few words that it says the right one now and then."""
    import tokenizers
    import torch
    import transformers

    folder, words = tmp_path_factory.mktemp("model"), ["?", *WORDS]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({w: n for n, w in enumerate(words)}, "?"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="?").save_pretrained(folder)
    torch.manual_seed(0)
    sizes = {"vocab_size": len(words), "n_embd": 16, "n_layer": 1, "n_head": 2, "n_positions": 32}
    config = transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0, initializer_range=0.2)
    transformers.GPT2LMHeadModel(config).save_pretrained(folder)
    return str(folder)


@pytest.mark.torch
def test_the_demo_loses_nothing_and_repeats_the_killed_steps_with_the_same_records(tiny_model):
    command = [sys.executable, "-m", "rollstore", "demo", "--llm", "--json", "--model", tiny_model]
    process = subprocess.run(command, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    result = json.loads(process.stdout)
    assert process.stderr.count("SIGKILL") == 2
    assert (result["repeated_steps"], result["changed_steps"]) == ([3, 4], [])
    assert result["generated"] == 160 * 8 + 16 == result["trained"] + sum(result["dropped"].values())
    assert result["dropped"]["filtered"] and result["trained_twice"] == 0
    assert max(result["tokens_by_rank"]) < 1.03 * min(result["tokens_by_rank"])


@pytest.mark.torch
def test_packed_records_have_the_logprobs_with_which_each_was_sampled(tiny_model):
    from rollstore_contrib.demo.llm._model import LanguageModel

    model = LanguageModel(tiny_model)
    groups = model.generate(["dog", "sun moon star"], [2, 4], each=3)
    batch = Batch.from_records(groups[0] + groups[1])
    assert batch.lengths("tokens").tolist() == [3] * 3 + [7] * 3
    assert np.allclose(model.logprobs(batch).detach(), batch.packed("logprobs")[0], atol=1e-5)


def test_the_audit_notices_a_lost_group_a_repeated_one_and_a_changed_step(open_buffer, tmp_path):
    queue = open_buffer()
    for step, task in [(1, 0), (2, 1), (2, 0)]:
        queue.write([{"tokens": [task]}] * 2, group=task)
        note_step(tmp_path, 0, step, queue.take(2))
    result = audit(tmp_path, tasks=4, group_size=2, dropped={"filtered": 2})
    assert (result["lost"], result["trained_twice"], result["changed_steps"]) == (2, 2, [2])


def test_the_reward_is_the_share_of_words_in_their_place():
    assert [grade(answer, "dog sun") for answer in (" dog sun", " dog", " sun dog", "")] == [1, 0.5, 0, 0]


@pytest.mark.parametrize("flags", [["--model", "gpt2"], ["--llm", "--steps", "20000"]])
def test_an_option_of_the_other_demo_is_refused(flags):
    assert CliRunner().invoke(build_app(), ["demo", *flags]).exit_code == 2
