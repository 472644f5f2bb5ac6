"""Seeded changes to stored bytes."""

import struct

import msgspec

LENGTH = struct.Struct("<I")
ODD_ELEMENTS = [
    0,
    1,
    2,
    7,
    40,
    -1,
    -2,
    2**31,
    2**40,
    2**62,
    2**63 - 1,
    -(2**63),
    0x7FF8 << 48,
]  # the last is NaN
ODD_VALUES = [
    *(None, True, 0, 1, 2, -1, 255, 4097, 2**31 - 1, 2**40, 2**63 - 1, -(2**63), 2**64 - 1),
    *(
        0.5,
        -1.0,
        1e308,
        float("inf"),
        float("nan"),
        "",
        "default",
        "<i8",
        "<f8",
        "|b1",
        "|O",
        "<U0",
        "<M8[x]",
    ),
    *(
        "antigravity",
        "antigravity:fly",
        b"",
        b"\xff" * 8,
        b"cantigravity\nfly\n.",
        [],
        [0],
        [[]],
        {},
        {"a": 1},
    ),
]


def scramble(data, rng):
    changed, place = bytearray(data), rng.randrange(len(data))
    match rng.randrange(5):
        case 0:
            changed[place] ^= 1 << rng.randrange(8)
        case 1:
            changed[place] = rng.choice([byte for byte in b"\x00\x7f\xc6\xdd\xdf\xff" if byte != data[place]])
        case 2:
            del changed[place:]
        case 3:
            del changed[place : place + rng.randint(1, 8)]
        case 4:
            changed[place:place] = rng.choice([rng.randbytes(4), b"\x91" * 5000])
    return bytes(changed)


def repacked(data, rng):
    """MessagePack with one value changed, which gets much further than changed bytes do."""
    root = [msgspec.msgpack.decode(data)]
    places, pending = [], [root]
    while pending:
        holder = pending.pop()
        for key in list(holder) if isinstance(holder, dict) else range(len(holder)):
            places.append((holder, key))
            pending += [holder[key]] if isinstance(holder[key], list | dict) else []
    holder, key = rng.choice(places)
    value, draw = holder[key], rng.random()
    if draw < 0.1 and holder is not root:
        del holder[key]
    elif draw < 0.7 and isinstance(value, msgspec.msgpack.Ext) and value.code < 2:
        holder[key] = msgspec.msgpack.Ext(value.code, repacked(value.data, rng))
    elif draw < 0.5 and isinstance(value, bytes) and value and len(value) % 8 == 0:  # it may be an array
        at, element = rng.randrange(0, len(value), 8), struct.pack("<q", rng.choice(ODD_ELEMENTS))
        holder[key] = value[:at] + rng.choice([element, element, element, b"", element * 2]) + value[at + 8 :]
    elif draw < 0.7 and isinstance(value, bytes) and value:
        holder[key] = scramble(value, rng)
    elif draw < 0.4 and type(value) is int and abs(value) < 2**62:
        holder[key] = value + rng.choice([-2, -1, 1, 2])
    else:
        holder[key] = rng.choice([odd for odd in ODD_VALUES if draw > 0.7 or type(odd) is type(value)] or [0])
    return msgspec.msgpack.encode(root[0])


def mutated(data, rng):
    return scramble(data, rng) if rng.random() < 0.3 else repacked(data, rng)


def mutated_records(data, rng):
    end = LENGTH.size + LENGTH.unpack_from(data)[0]
    if rng.random() < 0.3:
        return scramble(data, rng)
    description = repacked(data[LENGTH.size : end], rng)
    return LENGTH.pack(len(description)) + description + data[end:]


def mutated_chunk(body, rng):
    """The body of a chunk of any kind."""
    kind, rest = body[:1], body[1:]
    if kind == b"B":
        return kind + mutated(rest, rng)
    if kind == b"F":
        start = struct.pack("<q", rng.choice(ODD_ELEMENTS)) if rng.random() < 0.1 else rest[:8]
        return kind + start + mutated_records(rest[8:], rng)
    # The preamble of a packed chunk has a length before it, as a description has.
    end = LENGTH.size + LENGTH.unpack_from(rest)[0] if kind == b"P" and rng.random() < 0.6 else 0
    return kind + rest[:end] + mutated_records(rest[end:], rng)
