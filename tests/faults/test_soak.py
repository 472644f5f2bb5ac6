"""A short soak on each backend and of each workload, and on backends that were broken on purpose."""

import contextlib
import itertools
import signal

import pytest

from rollstore import Chunk
from rollstore_backends.sqlite import SQLiteBackend
from tests.faults import history, sites, steady
from tests.faults.crew import Crew, Stalled, wait_for
from tests.faults.failover import PostgreSQLPair, RedisPair
from tests.faults.soak import Campaign, shared_out, soak
from tests.faults.workloads import WORKLOADS, Reader, Writer
from tests.support.servers import MissingProgram

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]
# A few for each site. The long soak injects every kind that fits.
SCENARIOS = {
    (
        "sqlite",
        "queue",
    ): "kill in write, kill in ack, kill in compact, pause in lease, out of space, torn tail",
    ("sqlite", "updates"): "kill in update, Ctrl-C in update, SIGTERM in get",
    ("sqlite", "scores"): "kill in score, Ctrl-C in score, SIGTERM in score",
    ("sqlite", "marks"): "kill in mark, kill in rewind, kill in unmark, Ctrl-C in rewind, SIGTERM in ack",
    ("sqlite", "reservations"): "kill in write, Ctrl-C in reserve, Ctrl-C in release, SIGTERM in write",
    ("sqlite", "frames"): "kill in write, kill in compact, Ctrl-C in sample",
    ("jsonl", "queue"): "kill in write, kill in compact, Ctrl-C in take, out of space, torn tail",
    ("duckdb", "queue"): "kill in write, out of space, torn tail",
    ("redis", "queue"): "kill server, drop reply, delay request, out of space, torn tail",
    ("postgresql", "queue"): "kill server, kill in write, drop reply, swallow reply, pause server",
    ("postgresql-failover", "queue"): "failover",
    ("redis-failover", "queue"): "failover",
    ("mysql", "queue"): "kill server, pause in write, drop reply, drop connections",
    ("jsonl-s3", "queue"): "kill in compact, drop reply",
    ("duckdb-ray", "queue"): "kill actor in compact",
    ("queue-served", "queue"): "kill in write, kill in lease, pause in ack, Ctrl-C in lease, pause server",
    ("sqlite-served", "queue"): "kill server, SIGTERM server, kill in write, SIGTERM in ack",
    ("redis-served", "queue"): "kill in write, pause in write, kill in ack",
}
IN_RAY = pytest.mark.xdist_group("ray")


@contextlib.contextmanager
def skipping_without_servers():
    try:
        yield
    except MissingProgram as error:
        pytest.skip(str(error))


def kinds_of(violations):
    return {violation.partition(":")[0] for violation in violations}


@pytest.mark.parametrize(
    ("name", "workload"),
    [pytest.param(*each, marks=[IN_RAY] * sites.runs_in_ray(each[0])) for each in SCENARIOS],
)
def test_nothing_is_lost_under_faults(name, workload):
    kinds = SCENARIOS[name, workload].split(", ")
    with skipping_without_servers(), sites.site(name) as site:
        result = soak(site, workload, seed=0, kinds=kinds)
    assert result.violations == []
    assert set(result.faults) == set(kinds)
    assert all(result.succeeded[kind] for kind in WORKLOADS[workload].progress)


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
    assert kinds_of(soak(site, "queue", seed=0, kinds=["kill in write"]).violations) == {"altered"}


class Deaf(Reader):
    def step(self):
        self.call("stats", self._swallow_ctrl_c)

    def _swallow_ctrl_c(self):
        with contextlib.suppress(KeyboardInterrupt):
            self.buffer.stats()


def test_the_suite_catches_a_lost_signal(tmp_path):
    with contextlib.closing(Crew({"path": f"{tmp_path}/b.db"}, WORKLOADS["queue"], seed=0)) as crew:
        crew.add(Deaf).signal_in("stats", 0.5, signal.SIGINT)
        crew.finish()
    [violation] = history.violations(crew.calls)
    assert "the program never got SIGINT" in violation


def test_the_suite_catches_storage_that_forgets_in_a_crash(tmp_path):
    with contextlib.closing(Crew({"path": f"{tmp_path}/b.db"}, WORKLOADS["queue"], seed=0)) as crew:
        crew.add(Writer)
        wait_for(crew.watch(lambda call: call.kind == "write" and call.succeeded), "a write")
        crew.dismiss(crew.members[0])
        (tmp_path / "b.db-wal").unlink()
        crew.finish()
    assert "lost" in kinds_of(history.violations(crew.calls))


class KeepsRoom(Writer):
    def begin(self):
        self.buffer.reserve(1)


class KeepsLease(Writer):
    def begin(self):
        self.write(self.buffer, self.new_name())
        self.buffer.lease(1)


@pytest.mark.parametrize("role", [KeepsRoom, KeepsLease])
def test_the_suite_catches_a_live_handle_that_never_lets_go(tmp_path, role):
    with contextlib.closing(Crew({"path": f"{tmp_path}/b.db"}, WORKLOADS["queue"], seed=0)) as crew:
        crew.add(role)
        with pytest.raises(Stalled, match="the buffer to be empty"):
            crew.finish(seconds=2)


@pytest.mark.parametrize("servers", [PostgreSQLPair, RedisPair])
def test_the_suite_catches_a_failover_to_a_replica_that_lags(servers):
    with (
        skipping_without_servers(),
        servers(synchronous=False) as pair,
        contextlib.closing(Crew(pair.settings, WORKLOADS["queue"], seed=0)) as crew,
    ):
        pair.hold_replication()
        crew.add(Writer)
        wait_for(crew.watch(lambda call: call.kind == "write" and call.succeeded), "a write")
        crew.dismiss(crew.members[0])
        pair.fail_over()
        crew.finish()
    assert "lost" in kinds_of(history.violations(crew.calls))


def test_a_scenario_that_crashes_is_reported_beside_the_others(capsys):
    campaign = Campaign({("no such site", "queue"): 1, ("sqlite", "updates"): 2}, seed=0, seconds=600)
    campaign.run(jobs=1)
    total = campaign.report()
    assert (total.faults.total(), kinds_of(total.violations)) == (2, {"crashed"})
    assert "updates on sqlite: 2 faults" in capsys.readouterr().out


def test_the_scenarios_share_all_the_faults():
    assert sum(shared_out(100, ["sqlite", "redis"], ["queue", "marks"]).values()) in range(100, 104)


def test_the_steady_run_works_and_measures():
    with sites.site("sqlite") as site:
        rounds, samples = steady.steady(site, seconds=0.5, looks=3)
    assert rounds and len(samples) == 3 and all(itertools.chain(*samples))
