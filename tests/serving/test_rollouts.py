from tests.support.rollout_scenario import SETTINGS, check_reads_and_attempts, check_reserved_room


def test_budgets_attempts_and_curricula_work_through_a_server(client):
    check_reads_and_attempts(client(**SETTINGS))


def test_clients_share_reserved_room(client):
    check_reserved_room(client(**SETTINGS), client())
