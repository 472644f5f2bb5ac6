"""Five steps in two episodes, in the forms that other software writes. The first episode terminates."""

import base64
import io
import itertools
import json
import pickle
import sqlite3
import struct

import h5py
import lz4.frame
import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

OBS = [[0.5, -1.0], [1.5, 2.0], [2.5, 3.25], [10.0, 0.125], [11.0, 7.5]]
NEXT_OBS = [[1.5, 2.0], [2.5, 3.25], [3.5, 4.0], [11.0, 7.5], [12.0, 8.5]]
ACTIONS = [0, 1, 1, 0, 2]
REWARDS = [1.0, -0.5, 2.0, 0.25, 1500.5]
TERMINATED = [False, False, True, False, False]
TRUNCATED = [False, False, False, False, True]
EPISODES = [7, 7, 7, 9, 9]
COLUMNS = {"obs": OBS, "action": ACTIONS, "reward": REWARDS, "next_obs": NEXT_OBS}
COLUMNS |= {"terminated": TERMINATED, "truncated": TRUNCATED}
ROWS = [dict(zip(COLUMNS, row, strict=True)) for row in zip(*COLUMNS.values(), strict=True)]
PARTS = [slice(0, 3), slice(3, 5)]


def records(buffer):
    return [record for batch in buffer.scan(1000) for record in batch.records()]


def episode_lengths(buffer):
    numbers = [number for batch in buffer.scan(1000) for number in batch.episodes.tolist()]
    return [numbers.count(number) for number in dict.fromkeys(numbers)]


def assert_the_sample(buffer):
    (batch,) = buffer.scan(100)
    assert {name: batch[name].tolist() for name in COLUMNS} == COLUMNS
    assert batch["terminated"].dtype == batch["truncated"].dtype == bool
    assert episode_lengths(buffer) == [3, 2]
    assert sorted(np.diff(buffer.sample(2, strategy="fifo", unit="episodes", timeout=0).offsets)) == [2, 3]


def jsonl(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def table(rows=ROWS, delimiter=",", cell=json.dumps):
    lines = [rows[0], *([f'"{cell(value)}"' for value in row.values()] for row in rows)]
    return "".join(delimiter.join(line) + "\n" for line in lines)


def packed(value, protocol=5):
    return base64.b64encode(lz4.frame.compress(pickle.dumps(value, protocol))).decode()


def rllib_batch(part=slice(None), pack=lambda array: array.tolist()):
    return {
        "type": "SampleBatch",
        "obs": pack(np.array(OBS, np.float32)[part]),
        "new_obs": pack(np.array(NEXT_OBS, np.float32)[part]),
        "actions": ACTIONS[part],
        "rewards": REWARDS[part],
        "terminateds": TERMINATED[part],
        "truncateds": TRUNCATED[part],
        "eps_id": EPISODES[part],
    }


def rllib_episode(part, lookback=0, **changes):
    def series(data):
        return {"data": data[:1] * lookback + data, "lookback": lookback, "finalized": False, "space": None}

    def array(values):
        data = np.array(values, "<f4").tobytes()
        return {b"nd": True, b"type": "<f4", b"kind": b"", b"shape": [2], b"data": data}

    state = {
        "id_": f"episode {part.start}",
        "observations": series([array(obs) for obs in [OBS[part][0], *NEXT_OBS[part]]]),
        "actions": series(ACTIONS[part]),
        "rewards": series(REWARDS[part]),
        "infos": series([{}] * (len(OBS[part]) + 1)),
        "extra_model_outputs": None,
        "is_terminated": TERMINATED[part][-1],
        "is_truncated": TRUNCATED[part][-1],
    }
    return msgspec.msgpack.encode(state | changes)


def parquet(columns):
    file = io.BytesIO()
    pq.write_table(columns if isinstance(columns, pa.Table) else pa.table(columns), file)
    return file.getvalue()


def npz(save=np.savez, **arrays):
    file = io.BytesIO()
    save(file, **arrays)
    return file.getvalue()


def hdf5(arrays, **attributes):
    file = io.BytesIO()
    with h5py.File(file, "w") as root:
        root.update(arrays)
        root.attrs.update(attributes)
    return file.getvalue()


def sqlite(**tables):
    connection = sqlite3.connect(":memory:")
    for name, rows in tables.items():
        connection.execute(f"create table {name} ({', '.join(rows[0])})")
        places = ", ".join("?" * len(rows[0]))
        connection.executemany(f"insert into {name} values ({places})", [list(row.values()) for row in rows])
    connection.commit()
    try:
        return connection.serialize()
    finally:
        connection.close()


def as_text(rows, cell=json.dumps):
    return [{name: cell(v) if isinstance(v, list) else v for name, v in row.items()} for row in rows]


def opcodes(value):
    """The opcodes that push a plain value."""
    file = io.BytesIO()
    pickler = pickle.Pickler(file, 3)
    pickler.fast = True
    pickler.dump(value)
    return file.getvalue()[2:-1]


def call(module, name, *arguments):
    return f"c{module}\n{name}\n(".encode() + b"".join(arguments) + b"tR"


def torch_tensor(elements, offset, shape, strides):
    reference = b"\x80\x02(" + opcodes("storage") + b"ctorch\nIntStorage\n" + opcodes("0") + b"tQ."
    header = [0x1950A86A20F9469CFC6C, 1001, {"little_endian": True}]
    data = b"".join(pickle.dumps(part, 2) for part in header) + reference + pickle.dumps(["0"], 2)
    data += struct.pack("<q", len(elements)) + np.array(elements, "<i4").tobytes()
    storage = call("torch.storage", "_load_from_bytes", opcodes(data))
    rest = map(opcodes, [offset, shape, strides, False])
    return call("torch._utils", "_rebuild_tensor_v2", storage, *rest, call("collections", "OrderedDict"))


def trinity_pickle(tokens=None):
    """An experience as Trinity-RFT 0.2.1 stores it, with the tokens 5, 6, 7."""
    fields = {"eid": {"task": 1}, "reward": 0.5, "info": {"model_version": 3}}
    items = b"".join(map(opcodes, itertools.chain(*fields.items(), ["tokens"])))
    items += tokens or torch_tensor([4, 5, 6, 7], 1, (3,), (1,))
    return b"\x80\x04ctrinity.common.experience\nExperience\n)\x81}(" + items + b"ub."


def trinity_blob():
    """The same experience, as Trinity-RFT 0.6 stores it."""
    plain = pickle.dumps({"items": [{"eid": {"task": 1}, "reward": 0.5, "info": {"model_version": 3}}]})
    header = json.dumps({"0:tokens": {"dtype": "I32", "shape": [3], "data_offsets": [0, 12]}}).encode()
    tensors = struct.pack("<Q", len(header)) + header + np.array([5, 6, 7], "<i4").tobytes()
    return b"TRXP\x01" + struct.pack("<QQ", len(plain), len(tensors)) + plain + tensors


def stacked(values):
    """The values of some records as one array, or a dict or tuple of arrays."""
    if isinstance(values[0], dict):
        return {key: stacked([value[key] for value in values]) for key in values[0]}
    return tuple(map(stacked, zip(*values, strict=True))) if isinstance(values[0], list) else np.array(values)


def column(buffer, name):
    return stacked([record[name] for record in records(buffer)])


def episodes(buffer):
    steps = iter(records(buffer))
    return [stacked(list(itertools.islice(steps, length))) for length in episode_lengths(buffer)]


def assert_equal(ours, theirs, rows=slice(None)):
    """In structure, shape, values and the dtypes of arrays. `rows` chooses some of theirs."""
    if isinstance(theirs, dict | tuple):
        keys = theirs.keys() if isinstance(theirs, dict) else range(len(theirs))
        assert (type(ours), len(ours)) == (type(theirs), len(theirs))
        for key in keys:
            assert_equal(ours[key], theirs[key], rows)
    else:
        theirs = np.asarray(theirs)[rows]
        np.testing.assert_array_equal(ours, theirs)
        assert np.shape(ours) == theirs.shape
        assert theirs.ndim < 2 or np.asarray(ours).dtype == theirs.dtype
