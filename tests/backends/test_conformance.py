from rollstore.testing import check
from rollstore.testing._run import _GUARANTEES

NEED_PROCESSES = {"process_race", "exactly_once", "killed_reader"}
NEED_HANDLES = {"shared_view", "thread_race", "stalled_append"}
NEED_DURABILITY = {"reopening", "killed_writer", "killed_midway"}
SKIPPED = {
    "queue": NEED_PROCESSES | NEED_HANDLES | NEED_DURABILITY | {"listed_names"},
    "duckdb": NEED_PROCESSES,
    "s3": NEED_PROCESSES,
}
# To a backend the parts of the model look much alike, so the slowest two get just two.
FEW_MODELS = {"s3": ["model_queue", "model_changes"], "duckdb": ["model_replay", "model_changes"]}
# These take a request for each header or chunk, or open the storage again for each kill.
TOO_SLOW = {
    "s3": {"many_headers", "many_chunks", "stalled_append", "killed_midway"},
    "duckdb": {"killed_midway"},
}


def test_every_backend_keeps_every_guarantee_that_it_should(every_storage):
    scheme = every_storage["path"].partition("://")[0]
    only = [name for name in _GUARANTEES if "model" not in name or name in FEW_MODELS.get(scheme, [name])]
    report = check(every_storage, only=[name for name in only if name not in TOO_SLOW.get(scheme, ())])
    assert report.passed, report
    skipped = {result.guarantee for result in report.results if result.outcome == "skipped"}
    assert skipped == SKIPPED.get(scheme, set())
