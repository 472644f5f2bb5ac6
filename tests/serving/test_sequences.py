from tests.support.sequences import use_sequences


def test_sequences_work_through_a_server_that_knows_no_unit_of_the_client(server, open_at):
    use_sequences(open_at(server.url, seed=0))
