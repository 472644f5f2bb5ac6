"""A primary server with a replica, set up as the manual says. They change places at each failover."""

import shutil

import psutil

from tests.faults.crew import wait_for
from tests.support.redis_groups import RedisSentinel, ask
from tests.support.servers import HOST, PostgreSQLServer, find_program


class _PostgreSQLNode(PostgreSQLServer):
    def __init__(self, primary=None):
        super().__init__()
        self.primary = primary

    def ask(self, query):
        import psycopg

        with psycopg.connect(self.url, autocommit=True) as connection:
            cursor = connection.execute(query)
            return [row[0] for row in cursor] if cursor.description else []

    def _prepare(self):
        if self.primary is None:
            return super()._prepare()
        if identity := self._identity():
            shutil.chown(self.folder, identity["user"], identity["group"])
        copy = ["--write-recovery-conf", "--checkpoint=fast", "--no-sync", "--no-manifest"]
        return self._run([find_program("pg_basebackup"), "-d", self.primary.url, "-D", "data", *copy])

    def _command(self):
        return [*super()._command(), "--wal_keep_size=64MB", "--shared_buffers=16MB"]


class PostgreSQLPair:
    """Without `synchronous`, a commit does not wait for the replica, and a failover can lose it."""

    def __init__(self, synchronous=True):
        self._synchronous = synchronous
        self._primary = _PostgreSQLNode()
        self._replica = _PostgreSQLNode(self._primary)
        hosts = f"{HOST}:{self._primary.port},{HOST}:{self._replica.port}"
        url = f"postgresql://postgres@{hosts}/postgres?target_session_attrs=read-write"
        self.settings = {"path": url, "options": {"timeout": 2}}

    def __enter__(self):
        try:
            self._primary.start()
            if self._synchronous:  # the replica copies this setting with the data
                self._primary.ask("ALTER SYSTEM SET synchronous_standby_names = '*'")
                self._primary.ask("SELECT pg_reload_conf()")
            self._add_replica()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self._replica.stop()
        self._primary.stop()

    def _senders(self):
        return self._primary.ask("SELECT pid FROM pg_stat_replication WHERE state = 'streaming'")

    def _add_replica(self):
        self._replica.primary = self._primary
        self._replica.start()
        wait_for(self._senders, "the replica to follow")

    def hold_replication(self):
        for pid in self._senders():
            psutil.Process(pid).suspend()

    def fail_over(self):
        """Kills the primary and promotes the replica. The old primary's data is never used again."""
        self._primary.kill()
        self._primary.stop()
        self._primary, self._replica = self._replica, self._primary
        assert self._primary.ask("SELECT pg_promote()") == [True]
        self._add_replica()


class RedisPair:
    """Under a sentinel. Without `synchronous`, writes go on while the replica is cut off."""

    def __init__(self, synchronous=True):
        self._group = RedisSentinel(down_after=2)  # or a busy machine fails over by itself
        self.settings = {"path": self._group.url, "options": {"min_replicas": int(synchronous)}}

    def __enter__(self):
        self._group.start()
        return self

    def __exit__(self, *_):
        self._group.stop()

    def hold_replication(self):
        replica = self._group.replica
        ask(replica, "CONFIG", "SET", "masterauth", "wrong")
        ask(replica, "CLIENT", "KILL", "TYPE", "master")

    def fail_over(self):
        self._group.fail_over()
        ask(self._group.primary, "CONFIG", "SET", "masterauth", "")
        self._group.heal()
