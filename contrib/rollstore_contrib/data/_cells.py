"""Numbers, flags and arrays from the text and bytes in which people store them. Bad ones raise ValueError."""

import ast
import base64
import io
import json
import math
import re
import warnings
from typing import IO, Any

import msgspec
import numpy as np

from rollstore.plugins import require
from rollstore_contrib.data import _pickles
from rollstore_contrib.data._limits import Limits

_PACKED = "BCJNG"  # the start of an LZ4 frame, in base64
_NPY = b"\x93NUMPY"
_NUMBER = re.compile(r"[+-]?((\d+(\.\d*)?|\.\d+)(e[+-]?\d+)?|nan|inf|infinity)", re.IGNORECASE | re.ASCII)
_WHOLE = re.compile(r"[+-]?\d{1,18}", re.ASCII)
_WORDS = {
    **dict.fromkeys(["true", "t", "yes", "y", "wahr", "vrai", "verdadero"], True),
    **dict.fromkeys(["false", "f", "no", "n", "falsch", "faux", "falso"], False),
}
NO_VALUE = {"", "na", "n/a", "#n/a", "null", "none", "\\n"}
_TYPE_NAME = r"(?:np\.|numpy\.|torch\.)?(?:array|tensor|float\d+|u?int\d+|bool_?)"
_CALL = re.compile(rf"{_TYPE_NAME}\(")
_KEYWORD = re.compile(
    r",\s*(?:dtype=[\w.']+|device='[\w:]+'|requires_grad=\w+|grad_fn=<\w+>|shape=\([\d, ]*\))"
)
_ARRAY_START = re.compile(rf"\s*(?:(?:{_TYPE_NAME}\(|[\[({{])\s*)+(?:[-+.\d\])]|nan|inf|true|false)", re.I)
_TOKEN = re.compile(rf"{_TYPE_NAME}\(|[\[\](){{}}]|[^\s\[\](){{}},;]+")
_GAP = re.compile(r"(?:^|[\[,])\s*,")
_ACCOUNTING = re.compile(r"\s*\([\d.]+\)\s*")
_QUOTED = re.compile(r"['\"]")
_CLOSERS = {"[": "]", "(": ")", "{": "}"}


def shown(value: Any) -> str:
    text = repr(value)
    return text if len(text) <= 60 else f"{text[:57]}..."


def json_value(text: str, limits: Limits) -> Any:
    try:
        try:
            value = msgspec.json.decode(text)
        except msgspec.DecodeError:
            value = json.loads(text)  # slower, but it knows NaN and says where the fault is
    except RecursionError:
        limits.check("depth", len(text), "the nesting")
        raise
    if text.count("[") + text.count("{") > limits.depth:
        limits.check_nesting(value)
    return value


def number(text: str) -> int | float:
    text = text.strip().replace("\N{MINUS SIGN}", "-")
    if _WHOLE.fullmatch(text):
        return int(text)
    if _NUMBER.fullmatch(text):
        return float(text)
    raise ValueError(f"{shown(text)} is not a number")


def flag(value: Any) -> bool:
    if isinstance(value, list | np.ndarray) and np.size(value) == 1:
        value = np.ravel(np.asarray(value, object))[0]
    if isinstance(value, str):
        text = value.strip(" []").lower()
        if text in _WORDS or not text:
            return _WORDS.get(text, False)
        value = float(text) if _NUMBER.fullmatch(text) else value
    if isinstance(value, int | float | np.number | np.bool_) and value in (0, 1):
        return bool(value)
    raise ValueError(f"{shown(value)} is neither true nor false")


def is_missing(text: str) -> bool:
    """Whether it is what programs write in place of a number that they lack."""
    return text.strip().lower() in NO_VALUE - {"none"} or text.startswith("#")


def looks_numeric(text: str) -> bool:
    """Whether the text is meant as a number or an array, be it well-formed or not."""
    return bool(text.startswith(_PACKED) or _ARRAY_START.match(text) or _NUMBER.fullmatch(text.strip()))


def numeric(text: str, limits: Limits) -> Any:
    """A number or nested lists of them, as JSON, Python, NumPy, torch or PostgreSQL print them."""
    if is_packed(text):
        return unpacked(text, limits)
    if "..." in text:
        raise ValueError(f"{shown(text)} was printed with '...' in place of values, which are lost")
    if _ACCOUNTING.fullmatch(text):
        raise ValueError(f"{shown(text)} may be a negative number or an array: use a minus sign or []")
    if _GAP.search(text):
        raise ValueError(f"{shown(text)} has an empty element")
    if re.search(r"\d,\d", text) and re.search(r"\d;|\d\s+[-\d]", text):
        text = text.replace(",", ".")  # the elements are parted by something else, so these are decimal
    open_lists: list[tuple[str, list[Any]]] = [("", [])]
    for token in _TOKEN.findall(_KEYWORD.sub("", text)):
        if token[-1] in _CLOSERS:
            open_lists.append((token, []))
            limits.check("depth", len(open_lists) - 1, "the nesting")
        elif token in _CLOSERS.values():
            opener, items = open_lists.pop()
            if _CLOSERS.get(opener[-1:]) != token:
                raise ValueError(f"{shown(text)} has a stray {token!r}")
            open_lists[-1][1].extend(items if _CALL.match(opener) else [items])
        else:
            word = token.lower().removeprefix("np.").removesuffix("_")
            open_lists[-1][1].append(word == "true" if word in ("true", "false") else number(token))
    if len(open_lists) > 1 or not (items := open_lists[0][1]):
        raise ValueError(f"{shown(text)} is not a whole array")
    return items[0] if len(items) == 1 else items


def structure(text: str, limits: Limits) -> Any:
    """A list or mapping, as JSON or as Python prints it."""
    try:
        return json_value(text, limits)
    except json.JSONDecodeError:
        if looks_numeric(text) and not _QUOTED.search(_KEYWORD.sub("", text)):
            return numeric(text, limits)
    try:
        with warnings.catch_warnings(action="ignore"):
            value = ast.literal_eval(text.strip())
        return json_value(json.dumps(value), limits)
    except (SyntaxError, TypeError, MemoryError, RecursionError):
        raise ValueError(f"{shown(text)} is neither JSON nor a Python literal") from None


def is_packed(value: Any) -> bool:
    if isinstance(value, bytes):
        is_pickle = value[:1] == b"\x80" and value[-1:] == b"." and value[1] in (2, 3, 4, 5)
        return is_pickle or value.startswith((_PACKED.encode(), _NPY))
    return isinstance(value, str) and value.startswith(_PACKED)


def unpacked(value: str | bytes, limits: Limits) -> Any:
    """What RLlib packed, or what `np.save` or `pickle.dumps` put in a blob."""
    if isinstance(value, bytes) and value.startswith(_NPY):
        file = io.BytesIO(value)
        shape, fortran, dtype = npy_header(file)
        if dtype.hasobject:
            raise ValueError("arrays of dtype object are refused, since only code could rebuild them")
        return _pickles.array_of(file.read(), dtype, shape, fortran)
    if isinstance(value, bytes) and value.startswith(b"\x80"):
        return _pickles.loads(value, limits)
    decompressor = require("lz4.frame", "reading RLlib's packed columns").LZ4FrameDecompressor()
    data, frame = bytearray(), base64.b64decode(value, validate=True)
    step = min(64 * len(frame), 4 << 20)  # it sets aside as much as it is allowed to give
    while not decompressor.eof:
        try:
            piece = decompressor.decompress(frame, step)
        except RuntimeError as error:
            raise ValueError(f"the packed value is damaged ({error})") from None
        if not piece and not decompressor.eof:
            raise ValueError("the packed value is cut short")
        data += piece
        frame = b""
        limits.check("decompressed_bytes", len(data), "the packed value")
    if not data.startswith(b"\x80"):
        raise ValueError("the packed value is not a pickle (RLlib used Arrow's serialiser until 2020)")
    return _pickles.loads(bytes(data), limits)


def npy_header(file: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    npy = np.lib.format
    read = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
    try:
        with warnings.catch_warnings(action="ignore"):
            shape, fortran, dtype = read(file)
    except Exception as error:  # NumPy lets the errors of Python's tokeniser through
        raise ValueError(f"the header of an array is damaged ({error})") from None
    if min(shape, default=0) < 0 or not math.prod(shape[1:]) * dtype.itemsize:
        raise ValueError(f"an array cannot have rows of {dtype} with shape {shape}")
    return shape, fortran, dtype
