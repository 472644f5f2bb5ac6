"""Large payloads go round the actor."""

import numpy as np
import pytest

from rollstore._ray import transport
from rollstore._service import ahead
from tests.serving.tools import check_heavy, heavy

pytestmark = pytest.mark.xdist_group("ray")
RECORDS, BYTES = 16, 200_000


@pytest.fixture
def carried(monkeypatch):
    """The sizes of the requests and of the replies that Ray has carried."""
    requests, replies, pack, unpack = [], [], transport.pack, transport.unpack

    def counting_pack(message):
        requests.append(len(packed := pack(message)))
        return packed

    monkeypatch.setattr(transport, "pack", counting_pack)
    monkeypatch.setattr(
        transport, "unpack", lambda data, copies: replies.append(len(data)) or unpack(data, copies)
    )
    return requests, replies


def write_and_take(buffer):
    buffer.write([heavy(number, BYTES) for number in range(RECORDS)])
    batch = buffer.take(RECORDS)
    assert check_heavy(batch) == list(range(RECORDS))
    batch["pixels"][:] = 0  # they are the reader's own


@pytest.mark.parametrize("kind", ["queue", "sqlite", "redis"])
def test_ray_carries_no_large_payload(in_ray, new_storage, carried, kind):
    write_and_take(in_ray(new_storage(kind)["path"]))
    assert max(map(sum, carried)) < BYTES


def test_ray_carries_them_if_asked_to(in_ray, carried):
    write_and_take(in_ray(options={"bypass": False}))
    assert min(map(sum, carried)) > RECORDS * BYTES


def test_a_loop_makes_one_call_for_a_batch(in_ray, carried, monkeypatch):
    monkeypatch.setattr(ahead, "_LOOP_SECONDS", 2)
    buffer = in_ray(lease_seconds=3600)
    buffer.write([heavy(number, BYTES) for number in range(40)])
    carried[0].clear()
    seen = np.concatenate([check_heavy(buffer.take(2)) for _ in range(20)])
    assert seen.tolist() == list(range(40))
    assert len(carried[0]) < 30  # with a few to see the loop, and heartbeats
