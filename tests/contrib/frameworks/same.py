"""Equality that also asks for equal types."""

import numpy as np
import torch
from PIL import Image
from tensordict import TensorDict


def assert_same(found, expected):
    assert type(found) is type(expected), (found, expected)
    if isinstance(expected, torch.Tensor) and expected.is_nested:
        assert_same(found.unbind(), expected.unbind())
    elif isinstance(expected, torch.Tensor):
        torch.testing.assert_close(found, expected, rtol=0, atol=0)
    elif isinstance(expected, np.ndarray):
        assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
        assert_same(found.tolist(), expected.tolist())
    elif isinstance(expected, dict | TensorDict):
        assert set(found.keys()) == set(expected.keys())
        for key, value in expected.items():
            assert_same(found[key], value)
    elif isinstance(expected, list | tuple):
        for one, other in zip(found, expected, strict=True):
            assert_same(one, other)
    elif isinstance(expected, Image.Image):
        assert (found.mode, found.convert("RGBA").tobytes()) == (
            expected.mode,
            expected.convert("RGBA").tobytes(),
        )
    else:
        assert found == expected


def of_every_kind():
    pixels = Image.fromarray(np.arange(18, dtype=np.uint8).reshape(2, 3, 3))
    return [
        None,
        True,
        3,
        0.5,
        "text",
        b"bytes",
        [],
        {},
        (1, [2, ("three",)]),
        {4, 5},
        {"_type": "pickle", "value": b"only data"},
        {1: "int key", (2, 3): "tuple key", "a.b": {}},
        [{"role": "user", "content": [{"image": pixels}, {"image": pixels.convert("P")}]}],
        {"pixel_values": torch.ones(2, 3, dtype=torch.bfloat16), "grid": torch.Size([1, 2])},
        {"scalar": torch.tensor(2), "empty": torch.zeros(0, 3), "dtype": torch.float16},
        {"jagged": torch.nested.as_nested_tensor([torch.ones(1), torch.ones(2)], layout=torch.jagged)},
        {"table": TensorDict({"x": torch.ones(2, 1)}, [2])},
        np.arange(4, dtype=np.int16).reshape(2, 2),
        np.array(1.5),
        np.float32(0.25),
        np.float64(0.25),
        np.str_("word"),
        np.array(["a", "bc"]),
        np.array([[{"a": 1}, None]], object),
    ]
