"""The records that the benchmark writes. Each carries its number, so that a read can be checked."""

import numpy as np

S_BYTES = 4 * (17 + 6 + 1 + 17) + 1


def small(numbers):
    """S: one step of a control task, as columns."""
    reward = np.asarray(numbers, np.float32)
    return {
        "obs": reward[:, None] + np.arange(17, dtype=np.float32),
        "action": reward[:, None] - np.arange(6, dtype=np.float32),
        "reward": reward,
        "next_obs": reward[:, None] - np.arange(17, dtype=np.float32),
        "terminated": reward % 100 == 99,
    }


def atari(numbers):
    """A: one step with stacked frames, as columns."""
    reward = np.asarray(numbers, np.float32)
    frames = (reward % 251).astype(np.uint8)[:, None, None, None] + np.zeros((4, 84, 84), np.uint8)
    return {"obs": frames, "reward": reward, "next_obs": frames + 1}


def check_columns(columns, make):
    expected = make(np.asarray(columns["reward"]).reshape(-1))
    for name, values in expected.items():
        assert np.array_equal(np.asarray(columns[name]).reshape(values.shape), values), name


def long(number):
    """L: one rollout of a language model, 22 KB on average."""
    length = 512 + number * 2654435761 % 3585
    tokens = np.arange(number, number + length, dtype=np.int32)
    return {
        "tokens": tokens,
        "logprobs": -tokens.astype(np.float32),
        "mask": tokens % 3 > 0,
        "reward": float(number),
        "text": f"{number:08}" * 128,
        "info": {"task": number % 7, "source": "gsm8k"},
    }


def check_long(records):
    for record in records:
        expected = long(int(record["reward"]))
        for name in ("tokens", "logprobs", "mask"):
            assert np.array_equal(record[name], expected[name]), name
        assert (record["text"], dict(record["info"])) == (expected["text"], expected["info"])
