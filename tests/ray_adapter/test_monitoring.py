import functools

import pytest

import rollstore
from tests.support import monitoring


@pytest.mark.parametrize("shards", [1, 2])
def test_clients_reasons_and_overdue_leases_show_through_actors(in_ray, shards, caplog):
    """All on one buffer, since starting its actors takes most of the time."""
    first = in_ray(shards=shards)

    def open_handle(**settings):
        label = settings.pop("label", None)
        first.reconfigure(**settings)
        return in_ray(shards=shards, label=label)

    monitoring.check_clients(open_handle)
    first.clear()
    monitoring.check_reasons(open_handle, caplog)

    first.write([{"n": 0}] * 10)
    first.write([{"n": 0}] * 10)
    in_ray(shards=shards, label="hung").lease(20)
    waits = functools.partial(pytest.raises, rollstore.WaitTimeoutError)
    with waits(match=r"set aside as 'failed'.*20 records are leased, by 'hung' for \d+ s\."):
        first.lease(1, timeout=0)
    with waits(match="20 leased records take room .* by 'hung'"):
        first.write({"n": 0}, timeout=0)

    first.clear()
    first.reconfigure(max_deliveries=None)
    monitoring.check_max_lease_seconds(open_handle)
