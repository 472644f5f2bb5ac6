"""What the workers write. Everything follows from a name, so the checker can make it again."""

import random
import zlib
from typing import NamedTuple

import numpy as np

FRAMED = "+frames"
_SCREENS = np.random.default_rng(0).integers(0, 4, (60, 24, 24), np.uint8)


class Seen(NamedTuple):
    """A record as a reader got it. `stamp` names the update that it carried."""

    id: int
    name: str
    index: int
    digest: int
    stamp: str | None = None


def records_of(name):
    """The records of the write with this name. A few are large enough for a chunk of their own."""
    rng = random.Random(name)
    sizes = [rng.choices([0, 30, 1500, 150_000], [5, 70, 24, 1])[0] for _ in range(rng.randint(1, 5))]
    records = [
        {
            "name": name,
            "index": index,
            "reward": rng.random(),
            "obs": np.frombuffer(rng.randbytes(size), "u1"),
        }
        for index, size in enumerate(sizes)
    ]
    if name.endswith(FRAMED):  # stacks that overlap, within the write and with those of other writes
        for at, record in enumerate(records, rng.randrange(len(_SCREENS) - 10)):
            record |= {"obs": _SCREENS[at : at + 4], "next_obs": _SCREENS[at + 1 : at + 5]}
    return records


def metadata_of(name):
    number = zlib.crc32(name.encode())
    return {"priority": number % 7 + 0.5, "version": number % 1000, "group": name}


def digest(record, priority, version, group):
    arrays = [record[field] for field in ("obs", "next_obs") if field in record]
    layouts = [(array.dtype.str, array.shape) for array in arrays]
    described = (sorted(record), record["reward"], layouts, float(priority), int(version), group)
    return zlib.crc32(b"".join([repr(described).encode(), *(array.tobytes() for array in arrays)]))


def ballast_of(record):
    """Makes a write large enough to go round a server. Each record's is different throughout."""
    seed = zlib.crc32(f"{record['name']} {record['index']}".encode())
    return np.arange(seed, seed + 17_000 * (1 + seed % 4), dtype=np.int64)


def _trace(stamp, record_id):
    seed = zlib.crc32(stamp.encode())
    return np.arange(seed, seed + (3, 40, 3000)[seed % 3], dtype=np.int64) + record_id


def update_of(stamp, ids):
    """Two fields, so that half an update shows. The second is sometimes heavy."""
    return {"stamp": [stamp] * len(ids), "trace": np.stack([_trace(stamp, each) for each in ids])}


def seen_in(batch):
    """Ballast or a trace that is wrong stays in the record, which then counts as altered."""
    seen = []
    rows = zip(
        batch.ids.tolist(), batch.records(), batch.priorities, batch.versions, batch.groups, strict=True
    )
    for record_id, record, *metadata in rows:
        if "ballast" in record and np.array_equal(record["ballast"], ballast_of(record)):
            del record["ballast"]
        stamp = record.get("stamp")
        if stamp and np.array_equal(record.get("trace"), _trace(stamp, record_id)):
            del record["stamp"], record["trace"]
        seen.append(Seen(record_id, record["name"], record["index"], digest(record, *metadata), stamp))
    return seen
