from rollstore.testing import check

NEED_PROCESSES = {"process_race", "exactly_once", "killed_reader"}
SKIPPED = {
    "queue": NEED_PROCESSES | {"shared_view", "thread_race", "reopening", "killed_writer", "listed_names"},
    "duckdb": NEED_PROCESSES,
    "s3": NEED_PROCESSES,
}


def test_every_backend_keeps_every_guarantee_that_it_should(every_storage):
    report = check(every_storage)
    assert report.passed, report
    skipped = {result.guarantee for result in report.results if result.outcome == "skipped"}
    assert skipped == SKIPPED.get(every_storage["path"].partition("://")[0], set())
