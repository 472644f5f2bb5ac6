"""The faults. Each heals before it returns, and returns False if it turned out to hit nothing."""

import contextlib
import functools
import time

import psutil

from tests.faults import tripwire
from tests.faults.crew import happens, wait_for
from tests.faults.history import LONGEST_CALL
from tests.faults.worker import LEASE_SECONDS

_GROWING_FILES = ("*-wal", "*.wal", "*.jsonl", "journal", "*.incr.aof")


class Faults:
    def __init__(self, site, crew, rng):
        self._site, self._crew, self._rng = site, crew, rng

    def menu(self):
        """The faults that fit this site: name, weight and action."""
        site, with_arguments = self._site, functools.partial
        kills = 1 if site.in_ray else 4  # a new client of Ray takes seconds
        menu = [
            ("kill writer", kills, with_arguments(self.kill, "write")),
            ("kill reader", kills, with_arguments(self.kill, "lease", "ack")),
            ("kill in compaction", kills, with_arguments(self.kill, "compact")),
            ("pause writer", 2, with_arguments(self.pause, "write")),
            ("pause reader", 2, with_arguments(self.pause, "lease", "ack")),
            ("pause in compaction", 2, with_arguments(self.pause, "compact")),
        ]
        if site.in_ray:
            menu += [
                ("kill actor", 2, self.kill_actor),
                ("kill actor in compaction", 2, self.kill_compacting_actor),
                ("pause actor", 2, self.pause_actor),
            ]
        elif site.folder:
            menu += [("out of space", 3, self.fill_disk), ("torn tail", 3, self.tear)]
        if site.server:
            menu.append(("pause server", 2, self.pause_server))
        if site.proxy:
            menu.append(("drop connections", 2, self.drop_connections))
            for harm, weight in {"drop reply": 4, "swallow reply": 1, "delay request": 3}.items():
                menu.append((harm, weight, with_arguments(self.harm_message, harm)))
        if site.server and site.name not in ("jsonl-s3", "queue-served"):  # those keep their data in memory
            menu += [
                ("kill server", 2, with_arguments(self.kill_server, "write", "ack")),
                ("kill server in compaction", 1, with_arguments(self.kill_server, "compact")),
            ]
        if site.name == "redis":
            menu += [("out of space", 2, self.fill_redis), ("torn tail", 2, self.tear_redis)]
        return menu

    def _frozen_in(self, kinds):
        kind = self._rng.choice(kinds)
        role = {"write": "writer", "compact": None}.get(kind, "reader")
        member = self._rng.choice([m for m in self._crew.members if role in (*m.roles, None)])
        member.freeze_in(kind, self._rng.random())
        return member

    def _linger(self):
        """Sometimes for long enough that leases expire and clients give up."""
        time.sleep(self._rng.choice([0.05, 0.2, 1.5 * LEASE_SECONDS]))

    def kill(self, *kinds):
        member = self._frozen_in(kinds)
        self._crew.dismiss(member)
        self._crew.add(*member.roles)

    def pause(self, *kinds):
        member = self._frozen_in(kinds)
        self._linger()
        member.process.resume()

    def kill_server(self, *kinds):
        member = self._frozen_in(kinds)
        self._site.server.kill()
        member.process.resume()
        self._site.server.start()

    def pause_server(self):
        with self._site.server.paused():
            self._linger()

    def drop_connections(self):
        self._site.proxy.drop_connections()

    def harm_message(self, harm):
        self._site.proxy.plan(harm, self._rng.randrange(8))
        wait_for(lambda: self._site.proxy.is_done, "a message to harm")

    def kill_actor(self):
        self._site.actor_process().kill()
        self._crew.await_recovery()

    def kill_compacting_actor(self):
        import ray

        self._crew.await_recovery()
        fraction = self._rng.random()
        ray.cloudpickle.register_pickle_by_value(tripwire)  # the actor may not find the tests
        try:
            ray.get(self._site.in_actor(tripwire.die_while_compacting, fraction), timeout=LONGEST_CALL)
        except ray.exceptions.RayActorError:
            self._crew.await_recovery()

    def pause_actor(self):
        actor = self._site.actor_process()
        actor.suspend()
        self._linger()
        actor.resume()

    @contextlib.contextmanager
    def _size_limit(self, processes, folder):
        """Lets one of the growing files take a few bytes more. Gives a test of whether it has."""
        files = sorted(file for pattern in _GROWING_FILES for file in folder.rglob(pattern))
        file = self._rng.choice(files or [folder / "none yet"])
        limit = _size(file) + self._rng.randint(1, 600)
        _limit_file_size(processes, limit)
        yield lambda: _size(file) == limit
        _limit_file_size(processes, psutil.RLIM_INFINITY)

    def _watch_for_failure(self):
        return self._crew.watch(lambda call: call.error == "BackendError")

    def fill_disk(self):
        failed = self._watch_for_failure()
        with self._size_limit([member.process for member in self._crew.members], self._site.folder):
            return happens(failed, 3)

    def tear(self):
        """The kernel writes up to the limit and kills the writer, so the tail is part of a real write."""
        self._crew.await_recovery()
        members = list(self._crew.members)
        for member in members:
            member.tell("die when full")
        for member in members:
            member.await_notice("fragile")
            member.process.suspend()  # or the file would be past the limit before that is set
        with self._size_limit([member.process for member in members], self._site.folder) as is_torn:
            for member in members:
                member.process.resume()
            happens(lambda: any(member.has_exited for member in members), 3)
            for member in members:
                self._crew.dismiss(member)
            torn = is_torn()
        for member in members:
            self._crew.add(*member.roles)
        return torn

    def tear_redis(self):
        server = self._site.server
        process = psutil.Process(server.pid)
        process.rlimit(psutil.RLIMIT_CORE, (0, 0))
        with contextlib.ExitStack() as limited:
            with server.paused():
                is_torn = limited.enter_context(self._size_limit([process], server.folder))
            torn = happens(is_torn, 3)
            server.kill()
        server.start()
        return torn

    def fill_redis(self):
        import redis

        failed = self._watch_for_failure()
        with redis.Redis.from_url(self._site.server.url) as client:
            client.config_set("maxmemory", 1)
            hit = happens(failed, 3)
            client.config_set("maxmemory", 0)
        return hit


def _size(file):
    try:
        return file.stat().st_size
    except FileNotFoundError:
        return 0


def _limit_file_size(processes, limit):
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.rlimit(psutil.RLIMIT_FSIZE, (limit, psutil.RLIM_INFINITY))
