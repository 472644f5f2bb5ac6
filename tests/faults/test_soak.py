"""A short soak on each backend, and on backends that were broken on purpose."""

import contextlib
import itertools

import pytest

from rollstore import Chunk
from rollstore_backends.sqlite import SQLiteBackend
from tests.faults import history, sites, steady
from tests.faults.crew import Crew, wait_for
from tests.faults.soak import soak
from tests.support.servers import MissingProgram

pytestmark = pytest.mark.timeout(900)
# A few for each site. The long soak injects every kind that fits.
KINDS = {
    "sqlite": [
        "kill writer",
        "kill reader",
        "kill in compaction",
        "pause reader",
        "out of space",
        "torn tail",
    ],
    "jsonl": ["kill writer", "kill in compaction", "pause writer", "out of space", "torn tail"],
    "duckdb": ["kill writer", "out of space", "torn tail"],
    "redis": ["kill server in compaction", "drop reply", "delay request", "out of space", "torn tail"],
    "postgresql": ["kill server", "kill writer", "drop reply", "swallow reply", "pause server"],
    "mysql": ["kill server", "pause writer", "drop reply", "drop connections"],
    "jsonl-s3": ["kill in compaction", "drop reply"],
    "duckdb-ray": ["kill actor in compaction"],
    "queue-served": ["kill writer", "kill reader", "pause writer", "pause reader", "pause server"],
    "sqlite-served": ["kill server", "kill writer", "pause reader"],
    "redis-served": ["kill writer", "pause writer", "kill reader"],
}
IN_RAY = pytest.mark.xdist_group("ray")


@pytest.mark.parametrize("name", [pytest.param(n, marks=[IN_RAY] * n.endswith("-ray")) for n in KINDS])
def test_nothing_is_lost_under_faults(name):
    try:
        with sites.site(name) as site:
            result = soak(site, seed=0, kinds=KINDS[name])
    except MissingProgram as error:
        pytest.skip(str(error))
    assert result.violations == []
    assert set(result.faults) == set(KINDS[name])
    assert result.count("write") and result.count("ack")


class Altering(SQLiteBackend):
    def load(self, keys):
        return [
            Chunk.from_records(record | {"reward": 0.0} for record in chunk.records())
            if chunk and chunk.records()
            else chunk
            for chunk in super().load(keys)
        ]


def test_the_suite_catches_a_backend_that_alters_records(tmp_path):
    site = sites.Site(
        "altering", {"path": f"{tmp_path}/b.db", "storage_type": f"{__name__}:Altering"}, tmp_path
    )
    violations = soak(site, seed=0, kinds=["kill writer"]).violations
    assert {violation.partition(":")[0] for violation in violations} == {"altered"}


def test_the_suite_catches_storage_that_forgets_in_a_crash(tmp_path):
    with contextlib.closing(Crew({"path": f"{tmp_path}/b.db"}, seed=0)) as crew:
        crew.add("writer")
        wait_for(crew.watch(lambda call: call.kind == "write" and call.succeeded), "a write")
        crew.dismiss(crew.members[0])
        (tmp_path / "b.db-wal").unlink()
        crew.finish()
    assert {violation.partition(":")[0] for violation in history.violations(crew.calls)} >= {"lost"}


def test_the_steady_run_works_and_measures():
    with sites.site("sqlite") as site:
        rounds, samples = steady.steady(site, seconds=0.5, looks=3)
    assert rounds and len(samples) == 3 and all(itertools.chain(*samples))
