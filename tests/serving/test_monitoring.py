import pytest

from tests.support import monitoring, stalls


@pytest.mark.parametrize("name", stalls.STALLS)
def test_clients_of_a_server_learn_why_they_wait(memory_server, open_at, name):
    stalls.check(stalls.STALLS[name], lambda **settings: open_at(memory_server.url, **settings))


def test_clients_have_labels_and_show_what_they_hold(client):
    monitoring.check_clients(client)


def test_a_server_also_lists_the_clients_that_only_look(client):
    first, _ = client(), client(label="sampler")
    assert "sampler" in [each["label"] for each in first.stats()["clients"]]


def test_reasons_and_their_warnings_reach_the_client(client, caplog):
    monitoring.check_reasons(client, caplog)


def test_an_overdue_lease_goes_to_another_reader(client):
    monitoring.check_max_lease_seconds(client)
