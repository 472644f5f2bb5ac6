"""Reads arrays, tensors and Trinity experiences from pickles, without `pickle`.

The opcodes only build an inert tree. Functions of this module then stand in for a fixed list of names, so
nothing that a file names is imported or called.
"""

import dataclasses
import io
import math
import pickletools
from collections.abc import Callable
from typing import IO, Any

import numpy as np

from rollstore_contrib.data._limits import Limits

_LITERALS = {
    *("INT", "BININT", "BININT1", "BININT2", "LONG", "LONG1", "FLOAT", "BINFLOAT"),
    *("UNICODE", "BINUNICODE", "SHORT_BINUNICODE", "BINUNICODE8", "STRING", "BINSTRING", "SHORT_BINSTRING"),
    *("BINBYTES", "SHORT_BINBYTES", "BINBYTES8", "BYTEARRAY8"),
}
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False}
_TUPLES = {"EMPTY_TUPLE": 0, "EMPTY_LIST": 0, "TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3}
_STORAGES = {
    "Float": "<f4",
    "Double": "<f8",
    "Half": "<f2",
    "BFloat16": "bfloat16",
    "Bool": "?",
    "Long": "<i8",
    "Int": "<i4",
    "Short": "<i2",
    "Char": "i1",
    "Byte": "u1",
}
_TORCH_MAGIC = 0x1950A86A20F9469CFC6C


@dataclasses.dataclass
class _Node:
    """A name or, with `args`, a call of it."""

    name: str
    args: list[Any] | None = None
    state: Any = None
    items: dict[Any, Any] = dataclasses.field(default_factory=dict)


def plain_dtype(name: Any) -> np.dtype[Any]:
    dtype = np.dtype(name) if isinstance(name, str) else None
    if dtype is None or dtype.kind not in "biufcSU" or not dtype.itemsize:
        raise ValueError(f"arrays of dtype {dtype or name} are refused, since only code could rebuild them")
    return dtype


def array_of(data: Any, dtype: Any, shape: Any, fortran: bool = False) -> np.ndarray:
    if not isinstance(dtype, np.dtype):
        raise ValueError("an array lacks its dtype")
    data = data.encode("latin-1") if isinstance(data, str) else data  # from Python 2
    if len(data) != math.prod(map(int, shape)) * dtype.itemsize or (not data and any(shape[:1])):
        raise ValueError(f"{len(data):,} bytes are not an array of {dtype} with shape {tuple(shape)}")
    return np.frombuffer(data, dtype).reshape(shape, order="F" if fortran else "C")


def loads(data: bytes, limits: Limits) -> Any:
    return _Builder(limits, len(data)).build(_parse(io.BytesIO(data)), 0)


def _parse(file: IO[bytes]) -> Any:
    try:
        return _run(file)
    except (IndexError, KeyError, AttributeError, TypeError):
        raise ValueError("the pickle is damaged") from None


def _run(file: IO[bytes]) -> Any:
    stack: list[Any] = []
    below: list[list[Any]] = []
    memo: dict[Any, Any] = {}
    for opcode, argument, _ in pickletools.genops(file):
        name = opcode.name
        if name in _LITERALS:
            stack.append(argument)
        elif name in _CONSTANTS:
            stack.append(_CONSTANTS[name])
        elif name in ("MEMOIZE", "PUT", "BINPUT", "LONG_BINPUT"):
            memo[len(memo) if argument is None else argument] = stack[-1]
        elif name in ("GET", "BINGET", "LONG_BINGET"):
            stack.append(memo[argument])
        elif name == "MARK":
            below.append(stack)
            stack = []
        elif name in ("TUPLE", "LIST", "DICT", "APPENDS", "SETITEMS"):
            marked, stack = stack, below.pop()
            if name in ("TUPLE", "LIST", "DICT"):
                stack.append({} if name == "DICT" else [])
            _fill(stack[-1], marked)
        elif name in _TUPLES:
            stack.append([stack.pop() for _ in range(_TUPLES[name])][::-1])
        elif name == "EMPTY_DICT":
            stack.append({})
        elif name in ("APPEND", "SETITEM"):
            added = [stack.pop() for _ in range(1 if name == "APPEND" else 2)][::-1]
            _fill(stack[-1], added)
        elif name == "GLOBAL":
            stack.append(_named(*str(argument).split(" ", 1)))
        elif name == "STACK_GLOBAL":
            attribute = stack.pop()
            stack.append(_named(stack.pop(), attribute))
        elif name in ("REDUCE", "NEWOBJ"):
            args = stack.pop()
            stack.append(_Node(stack.pop().name, args))
        elif name == "BUILD":
            state = stack.pop()
            stack[-1].state = state
        elif name not in ("PROTO", "FRAME", "STOP", "READONLY_BUFFER", "BINPERSID"):
            raise ValueError(f"the pickle uses {name}, which no array or experience needs")
    return stack.pop()


def _fill(container: Any, items: list[Any]) -> None:
    if isinstance(container, list):
        container += items
    else:
        # Tuples are lists here, so a key cannot be a deep structure that would be costly to hash.
        target = container.items if isinstance(container, _Node) else container
        target.update(zip(items[::2], items[1::2], strict=True))


def _named(module: str, attribute: str) -> _Node:
    name = module + "." + attribute
    short = "numpy." + attribute if module.split(".")[0] == "numpy" else name
    if short not in _STAND_INS and short not in _TYPES:
        raise ValueError(f"the pickle names {name[:200]!r}, which is not an array, tensor or Trinity type")
    return _Node(short)


class _Builder:
    def __init__(self, limits: Limits, size: int) -> None:
        self.limits = limits
        # The memo lets a small pickle stand for a huge tree. Honest ones share little more than keys.
        self._values_left = 1000 + 16 * size
        self._bytes = 0

    def spend(self, size: int) -> None:
        self._bytes += size
        self.limits.check("decompressed_bytes", self._bytes, "the unpacked pickle")

    def build(self, node: Any, depth: int) -> Any:
        self._values_left -= 1
        if self._values_left < 0:
            raise ValueError("the pickle repeats its parts without end")
        if isinstance(node, str | bytes | bytearray):
            self.spend(len(node))
            return bytes(node) if isinstance(node, bytearray) else node
        if not isinstance(node, list | dict | _Node):
            return node
        self.limits.check("depth", depth, "the nesting")
        if isinstance(node, list):
            return [self.build(item, depth + 1) for item in node]
        if isinstance(node, dict):
            return {key: self.build(item, depth + 1) for key, item in node.items()}
        if node.args is None:
            return node.name
        if node.name not in _STAND_INS:
            raise ValueError(f"the pickle calls {node.name}, which may only be named")
        args, state = self.build(node.args, depth + 1), self.build(node.items or node.state, depth)
        try:
            return _STAND_INS[node.name](self, state, *args)
        except (TypeError, IndexError, KeyError, AttributeError, OverflowError):
            raise ValueError(f"the pickle gives {node.name} arguments that it never has") from None


def _storage(builder: _Builder, _: Any, data: bytes) -> np.ndarray:
    """What `torch.save` wrote before it used zip files: five pickles, a count and the elements."""
    file = io.BytesIO(data)
    magic, _, system, reference, _ = (builder.build(_parse(file), 0) for _ in range(5))
    if magic != _TORCH_MAGIC or not system["little_endian"]:
        raise ValueError("a tensor's storage is not in the form that torch writes")
    count = int.from_bytes(file.read(8), "little")
    import ml_dtypes  # noqa: F401 (teaches NumPy "bfloat16"; too slow for every start of the command)

    dtype = _STORAGES[reference[1].removeprefix("torch.").removesuffix("Storage")]
    return array_of(file.read(), np.dtype(dtype), [count])


def _tensor(builder: _Builder, _: Any, storage: Any, offset: int, shape: Any, steps: Any, *__: Any) -> Any:
    if not all(type(number) is int and number >= 0 for number in [offset, *shape, *steps]):
        raise ValueError("a tensor has an impossible shape")
    size = storage.itemsize
    builder.spend(math.prod(shape) * size)
    if 0 in shape:
        return np.empty(shape, storage.dtype)
    if offset + sum((n - 1) * step for n, step in zip(shape, steps, strict=True)) >= storage.size:
        raise ValueError("a tensor reaches outside its storage")
    bits = np.ascontiguousarray(storage).reshape(-1).view(f"u{size}")[offset:]
    view = np.lib.stride_tricks.as_strided(bits, shape, [step * size for step in steps])
    return view.copy().view(storage.dtype)


_EXPERIENCE = "trinity.common.experience"
_TYPES = {"numpy.ndarray", *(f"torch.{kind}Storage" for kind in _STORAGES)}
# Each takes the builder, the state that the pickle sets afterwards, and the arguments.
_STAND_INS: dict[str, Callable[..., Any]] = {
    "numpy.dtype": lambda _, state, code, *__: plain_dtype(code).newbyteorder(state[1]),
    "numpy.scalar": lambda _, __, dtype, data: array_of(data, dtype, [])[()],
    "numpy._frombuffer": lambda _, __, data, dtype, shape, order: array_of(data, dtype, shape, order == "F"),
    "numpy._reconstruct": lambda _, state, *__: array_of(state[4], state[2], state[1], state[3]),
    "_codecs.encode": lambda _, __, text, ___: text.encode("latin-1"),  # bytes, before protocol 3
    "collections.OrderedDict": lambda _, state: state or {},
    "torch.storage._load_from_bytes": _storage,
    "torch._utils._rebuild_tensor_v2": _tensor,
    f"{_EXPERIENCE}.Experience": lambda _, state: state,
    f"{_EXPERIENCE}.EID": lambda _, state: state,
    f"{_EXPERIENCE}.ExperienceType": lambda _, __, value: value,
}
