"""slime's own classes on the data source. It is not on PyPI, so set SLIME_CHECKOUT to a clone of v0.3.1."""

import argparse
import fractions
import json
import os
import signal

import pytest
import ray
import torch

import rollstore
from tests.contrib.frameworks.same import assert_same, of_every_kind
from tests.contrib.frameworks.trl_job import tokenizer
from tests.support import manual

if not os.environ.get("SLIME_CHECKOUT"):
    pytest.skip("SLIME_CHECKOUT is not set", allow_module_level=True)

from slime.utils.misc import load_function
from slime.utils.types import Sample

PATH = manual.block("frameworks.md", "sh", "--data-source-path").split()[-1]


@pytest.fixture
def args(tmp_path):
    tokenizer().save_pretrained(tmp_path / "model")
    (tmp_path / "prompts.jsonl").write_text("".join(json.dumps({"input": f"p{n}"}) + "\n" for n in range(9)))
    unset = "dump_details rollout_max_prompt_len multimodal_keys label_key tool_key buffer_filter_path"
    return argparse.Namespace(
        **dict.fromkeys(unset.split()),
        rollout_global_dataset=True,
        prompt_data=str(tmp_path / "prompts.jsonl"),
        hf_checkpoint=str(tmp_path / "model"),
        input_key="input",
        metadata_key="metadata",
        apply_chat_template=False,
        apply_chat_template_kwargs={},
        rollout_seed=1,
        rollout_shuffle=False,
        n_samples_per_prompt=2,
        save=str(tmp_path / "run"),
        load=str(tmp_path / "run"),
    )


def new_source(args):
    return load_function(PATH)(args)


def aborted(groups):
    for group in groups:
        for sample in group:
            sample.status, sample.response = Sample.Status.ABORTED, sample.response + "+"
    return groups


def shown(groups):
    return [group[0].prompt + group[0].response for group in groups]


def test_after_a_kill_the_buffer_and_the_prompts_are_those_of_the_checkpoint(cluster, args):
    @ray.remote(num_cpus=0)
    class RolloutManager:
        def run(self, args):
            self.source = source = new_source(args)
            source.load(-1)
            source.add_samples(aborted(source.get_samples(3)[1:]))
            source.save(0)
            groups = source.get_samples(4)
            before = shown(groups)
            source.add_samples(aborted(groups[1:]))
            return before, os.getpid()

    manager = RolloutManager.remote()
    after_the_checkpoint, pid = ray.get(manager.run.remote(args))
    os.kill(pid, signal.SIGKILL)
    assert after_the_checkpoint == ["p1+", "p2+", "p3", "p4"]
    for _ in range(2):
        source = new_source(args)
        source.load(0)
        assert source.get_buffer_length() == 2 and len(source) == 9
        groups = source.get_samples(4)
        assert shown(groups) == after_the_checkpoint
        assert [sample.index for group in groups for sample in group] == [*range(2, 10)]


def test_a_sample_comes_back_as_it_was_added(args):
    source = new_source(args)
    (group,) = aborted(source.get_samples(1))
    group[0].tokens, group[0].rollout_log_probs = [1, 2, 3], [-0.5]
    group[0].rollout_routed_experts, group[0].metadata = torch.ones(2, 3), {"all": of_every_kind()}
    group[0].spec_info.spec_verify_ct, group[0].own_attribute = 4, "kept"
    group[1] = [group[1], Sample(prompt="second turn")]
    source.add_samples([group])
    ((first, rest),) = new_source(args).get_samples(1)
    assert first.status is Sample.Status.ABORTED
    assert_same(
        [vars(sample) for sample in (first, *rest)], [vars(sample) for sample in (group[0], *group[1])]
    )
    assert new_source(args).get_buffer_length() == 0


def newest_only(args, rollout_id, buffer, count):
    newest = buffer[-1:]
    del buffer[1:]
    return newest


def test_what_a_buffer_filter_drops_stays_dropped(args):
    args.buffer_filter_path = f"{__name__}.newest_only"
    source = new_source(args)
    source.add_samples(aborted(source.get_samples(3)))
    assert shown(source.get_samples(1)) == ["p2+"]
    assert shown(new_source(args).buffer) == ["p0+"]


def test_old_marks_are_dropped_and_a_run_from_the_start_begins_empty(args, tmp_path, caplog):
    args.rollstore_buffer = {"path": f"sqlite:///{tmp_path}/own.db", "name": "aborted"}
    source = new_source(args)
    for rollout in range(4):
        source.add_samples(aborted(source.get_samples(1)))
        source.save(rollout)
    with rollstore.open(args.rollstore_buffer) as buffer:
        assert sorted(buffer.stats()["marks"]) == ["rollout-2", "rollout-3"]
    source.load(2)
    assert shown(source.buffer) == ["p0+++"]
    source.load(0)
    assert "no mark for rollout 0" in caplog.text and source.buffer == []
    source.add_samples(aborted(source.get_samples(1)))
    source = new_source(args)
    source.load(-1)
    assert shown(source.get_samples(1)) == ["p0"]


def test_a_group_that_cannot_be_stored_changes_nothing(args):
    source = new_source(args)
    groups = source.get_samples(2)
    groups[1][0].metadata["share"] = fractions.Fraction(1, 3)
    with pytest.raises(rollstore.RecordError, match="rollstore_allow_pickle"):
        source.add_samples(groups)
    assert source.buffer == new_source(args).buffer == []
    args.rollstore_allow_pickle = True
    new_source(args).add_samples(groups)
    assert new_source(args).buffer == groups
