"""The folder of a TensorFlow data set: TFRecord files, and `features.json` to say what they hold."""

import contextlib
import functools
import re
import zlib
from collections.abc import Iterator
from typing import IO, Any

import numpy as np

from rollstore.plugins import require
from rollstore_contrib.data import Folder, Source
from rollstore_contrib.data._layouts._images import Images

_SHARD = re.compile(r"[^/]*-(\w+)\.tfrecord-\d+(-of-\d+)?")
_PURPOSE = "reading TFRecord files"
_MASK = 0xA282EAD8
_MESSAGES = {
    "Example": [("features", "Features", "OPTIONAL")],
    "Features": [("feature", "Entry", "REPEATED")],
    "Entry": [("key", "STRING", "OPTIONAL"), ("value", "Feature", "OPTIONAL")],
    "Feature": [(f"{kind.lower()}_list", kind, "OPTIONAL") for kind in ("Bytes", "Float", "Int64")],
    **{kind: [("value", kind.upper(), "REPEATED")] for kind in ("Bytes", "Float", "Int64")},
}


def has_steps(folder: Folder) -> bool:
    if "features.json" not in folder or not any(map(_SHARD.fullmatch, folder.paths)):
        return False
    return "steps" in folder.json("features.json").get("featuresDict", {}).get("features", {})


def examples(folder: Folder) -> Iterator[dict[str, Any]]:
    """Of the split that `--table` names, or of all. A sequence is a mapping of columns."""
    source, description = folder.source, folder.json("features.json")
    shards = {path: match[1] for path in folder.paths if (match := _SHARD.fullmatch(path))}
    splits, wanted = sorted(set(shards.values())), source.options.table
    if wanted not in (None, *splits):
        raise ValueError(f"it has no split {wanted!r}, but {', '.join(splits)}")
    if wanted is None and len(splits) > 1:
        source.warn(f"the splits {', '.join(splits)} were all imported; --table chooses one.")
    for path in (path for path, split in shards.items() if wanted in (None, split)):
        with folder.open(path) as file:
            for data in _records(file, path, source):
                stored = {
                    entry.key: entry.value for entry in _example_class().FromString(data).features.feature
                }
                yield _decoded(description, stored, "", None, source)


@functools.cache
def _example_class() -> Any:
    """`tf.train.Example`, declared here so that reading one needs no TensorFlow."""
    descriptors, pools, factory = (
        require(f"google.protobuf.{name}", _PURPOSE)
        for name in ("descriptor_pb2", "descriptor_pool", "message_factory")
    )
    file = descriptors.FileDescriptorProto(name="example.proto", syntax="proto3")
    for name, members in _MESSAGES.items():
        fields = file.message_type.add(name=name).field
        for number, (member, kind, label) in enumerate(members, 1):
            typed = {"type_name": kind} if kind in _MESSAGES else {"type": f"TYPE_{kind}"}
            fields.add(name=member, number=number, label=f"LABEL_{label}", **typed)
    (pool := pools.DescriptorPool()).Add(file)
    return factory.GetMessageClass(pool.FindMessageTypeByName("Example"))


def _records(file: IO[bytes], path: str, source: Source) -> Iterator[bytes]:
    """Each is its length, a checksum of that, the data, and a checksum of the data."""
    crc32c = require("google_crc32c", _PURPOSE).value

    def checked(data: bytes, stored: bytes) -> bytes:
        crc = crc32c(data)
        if ((crc >> 15 | crc << 17) + _MASK & 0xFFFFFFFF).to_bytes(4, "little") != stored:
            raise ValueError(f"{path} is damaged or cut short")
        return data

    while length := file.read(8):
        size = int.from_bytes(checked(length, file.read(4)), "little")
        source.options.limits.check("decompressed_bytes", size, "an episode")
        yield checked(file.read(size), file.read(4))


def _decoded(feature: dict[str, Any], stored: Any, key: str, steps: int | None, source: Source) -> Any:
    """Within a sequence of `steps`, the values of all steps lie in one flat list."""
    if "featuresDict" in feature:
        parts = feature["featuresDict"].get("features", {}).items()
        return {
            name: _decoded(part, stored, f"{key}/{name}".lstrip("/"), steps, source) for name, part in parts
        }
    if "sequence" in feature and key == "steps":
        steps = len(stored["steps/is_last"].int64_list.value)
        return _decoded(feature["sequence"]["feature"], stored, key, steps, source) if steps else {}
    kind = next((kind for kind in ("tensor", "image", "text", "classLabel") if kind in feature), None)
    if kind is None or key not in stored:
        raise ValueError(
            f"the feature {key} is of a kind that is not read: import tfds.as_numpy(dataset) instead"
        )
    values = [value for _, listed in stored[key].ListFields() for value in listed.value]
    shape = tuple(int(size) for size in feature[kind].get("shape", {}).get("dimensions", ()))
    dtype, encoding = feature[kind].get("dtype", "int64"), feature[kind].get("encoding", "none")
    column: Any
    if kind == "image":
        column = Images(values, source, shape if -1 not in shape else None)
        column = column[:].view(np.float32) if dtype == "float32" else column  # four bytes of a PNG
    elif kind == "text" or dtype in ("string", "object", "str"):
        column = (
            np.array([text_or_bytes(each) for each in values], object).reshape(steps or 1, *shape).tolist()
        )
    elif encoding != "none":
        raw = (_inflated(each, source) if encoding == "zlib" else each for each in values)
        column = np.stack([np.frombuffer(each, dtype).reshape(shape) for each in raw])
    else:
        column = np.array(values).astype(dtype).reshape(steps or 1, *shape)
    return column if steps else column[:1][0]


def _inflated(data: bytes, source: Source) -> bytes:
    inflated = zlib.decompressobj().decompress(data, source.options.limits.decompressed_bytes + 1)
    source.options.limits.check("decompressed_bytes", len(inflated), "a tensor")
    return inflated


def text_or_bytes(data: bytes) -> str | bytes:
    """TensorFlow has one type for both."""
    with contextlib.suppress(UnicodeDecodeError):
        return data.decode()
    return data
