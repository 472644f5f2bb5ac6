from rollstore.testing import check
from rollstore.testing._run import _GUARANTEES

NEED_PROCESSES = {"process_race", "exactly_once", "killed_reader"}
SKIPPED = {
    "queue": NEED_PROCESSES | {"shared_view", "thread_race", "reopening", "killed_writer", "listed_names"},
    "duckdb": NEED_PROCESSES,
    "s3": NEED_PROCESSES,
}
# To a backend the four parts of the model look much alike, so the slowest two get just one.
ONE_MODEL = {"s3": "model_queue", "duckdb": "model_replay"}


def test_every_backend_keeps_every_guarantee_that_it_should(every_storage):
    scheme = every_storage["path"].partition("://")[0]
    only = [name for name in _GUARANTEES if "model" not in name or ONE_MODEL.get(scheme, name) == name]
    report = check(every_storage, only=only)
    assert report.passed, report
    skipped = {result.guarantee for result in report.results if result.outcome == "skipped"}
    assert skipped == SKIPPED.get(scheme, set())
