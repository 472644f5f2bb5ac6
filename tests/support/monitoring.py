"""What `stats`, `metrics` and `max_lease_seconds` promise, through any kind of handle."""

import os
import socket

import pytest

import rollstore
from tests.support.helpers import numbered, numbers


def check_clients(open_handle):
    first, trainer = open_handle(capacity=20), open_handle(label="trainer")
    first.acquire()
    first.write(numbered(*range(6)))
    lease = trainer.lease(4)
    clients = {
        client["label"]: client
        for client in first.stats()["clients"]
        if client["writers"] or client["leases"]
    }
    assert clients.keys() == {"trainer", default := f"{socket.gethostname()}:{os.getpid()}"}
    assert (clients[default]["writers"], clients[default]["leases"]) == (1, [])
    assert sum(each["records"] for each in clients["trainer"]["leases"]) == 4
    assert all(0 <= each["seconds"] < 60 for each in clients["trainer"]["leases"])
    metrics = first.metrics()
    assert (metrics["ready/default"], metrics["leased/default"], metrics["fill"]) == (2, 4, 0.3)
    assert 0 < metrics["longest_lease_seconds/default"] <= metrics["oldest_record_seconds"] + 1 < 60
    lease.ack()
    trainer.close()
    assert "trainer" not in [client["label"] for client in first.stats()["clients"]]


def check_reasons(open_handle, caplog):
    buffer = open_handle(required_fields=["n"], max_deliveries=1)
    buffer.write([{"n": 0}, {"m": 1}])
    with pytest.raises(ZeroDivisionError), buffer.lease(1):
        raise ZeroDivisionError
    aside = buffer.set_aside()
    assert dict(zip(aside.reasons, aside.records(), strict=True)) == {
        "failed": {"n": 0},
        "lacking_fields": {"m": 1},
    }
    assert buffer.set_aside("failed").records() == [{"n": 0}]
    assert "set aside 1 records as 'lacking_fields'" in caplog.text and "as 'failed'" in caplog.text


def check_max_lease_seconds(open_handle):
    hung, other = open_handle(max_lease_seconds=0.3), open_handle()
    hung.acquire()
    hung.write(numbered(0, 1))
    overdue = hung.lease(2)
    other.reconfigure(max_deliveries=5)  # which must not restart the lease's time, nor stop it
    again = other.lease(2, timeout=20)
    assert sorted(numbers(again.batch)) == [0, 1]
    with pytest.raises(rollstore.LeaseLostError):
        overdue.ack()
    stats = other.stats()
    assert stats["totals"]["failed"] >= 2 and stats["writers"] >= 1
