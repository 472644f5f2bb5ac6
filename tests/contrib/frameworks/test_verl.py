import fractions

import numpy as np
import pytest
import torch
from verl import DataProto

import rollstore
from rollstore_contrib.frameworks.verl import to_batch, to_data_proto
from tests.contrib.frameworks.same import assert_same, of_every_kind
from tests.support import manual


def objects(items):
    return np.fromiter(items, object)


def test_a_data_proto_comes_back_from_a_buffer_as_it_was(open_buffer):
    count = len(extra := of_every_kind())
    tensors = {
        "input_ids": torch.arange(count * 4).reshape(count, 4),
        "old_log_probs": torch.rand(count, 2).bfloat16(),
        "score": torch.rand(count),
        "mask": torch.rand(count, 4) > 0.5,
        "ragged": torch.nested.as_nested_tensor([torch.arange(n) for n in range(count)], layout=torch.jagged),
    }
    non_tensors = {
        "extra": objects(extra),
        "uid": objects(map(str, range(count))),
        "acc": objects(map(float, range(count))),
        "raw_prompt": objects([{"role": "user"}] for _ in range(count)),
        "turns": np.arange(count, dtype=np.int32),
        "source": np.array(["gsm8k"] * count),
        "pairs": np.array([["a", 1]] * count, object),
    }
    meta_info = {"temperature": 0.7, "eos_token_id": [1, 2]}
    data = DataProto.from_dict(tensors, non_tensors, meta_info | {"global_token_num": [4] * count})
    buffer = open_buffer()
    buffer.write(to_batch(data))
    found = to_data_proto(buffer.take(count))
    assert_same(dict(found.batch.items()), tensors)
    assert_same(found.non_tensor_batch, non_tensors)
    assert found.meta_info == meta_info


def test_the_manual_s_example_gives_the_first_group(tmp_path):
    group = manual.run("frameworks.md", "py", "to_data_proto", folder=tmp_path)["first_group"]
    assert group.batch["input_ids"].tolist() == [[0, 1, 2], [3, 4, 5]]
    assert group.non_tensor_batch["uid"].tolist() == ["a", "a"]


def test_fields_that_were_added_later_find_their_place(open_buffer):
    buffer = open_buffer()
    ids = buffer.write(to_batch(DataProto.from_dict(non_tensors={"uid": objects("ab")})))
    buffer.update(ids, {"reward": [0.0, 1.0], "judge": ["no", "yes"], "logprobs": [np.ones(1), np.ones(2)]})
    found = to_data_proto(buffer.get(ids[::-1]))
    assert found.batch["reward"].tolist() == [1, 0]
    assert [len(row) for row in found.batch["logprobs"].unbind()] == [2, 1]
    assert_same(found.non_tensor_batch, {"uid": objects("ba"), "judge": objects(["yes", "no"])})
    assert len(to_data_proto(buffer.get([]))) == 0


def test_pickle_is_neither_written_nor_read_unless_it_is_turned_on():
    data = DataProto.from_dict(non_tensors={"share": objects([fractions.Fraction(1, 3)])})
    with pytest.raises(rollstore.RecordError, match="'share' holds a Fraction"):
        to_batch(data)
    batch = to_batch(data, allow_pickle=True)
    with pytest.raises(rollstore.RecordError, match="is pickled"):
        to_data_proto(batch)
    assert_same(to_data_proto(batch, allow_pickle=True).non_tensor_batch, data.non_tensor_batch)
