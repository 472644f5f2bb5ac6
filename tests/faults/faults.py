"""The faults. Each heals before it returns, and returns False if it turned out to hit nothing."""

import contextlib
import functools
import signal
import time
from collections.abc import Callable
from typing import NamedTuple

import psutil

from tests.faults import tripwire
from tests.faults.crew import Stalled, happens, wait_for
from tests.faults.history import LEASE_SECONDS, LONGEST_CALL
from tests.faults.workloads import Reader

_GROWING_FILES = ("*-wal", "*.wal", "*.jsonl", "journal", "*.incr.aof")


class Fault(NamedTuple):
    """`name` is its kind, and for some kinds " in " and the call that it lands in."""

    name: str
    weight: float
    inject: Callable

    @property
    def ends_workers(self):
        return self.name.startswith(("kill in", "SIGTERM in", "torn tail"))


class Faults:
    def __init__(self, site, crew, rng):
        self._site, self._crew, self._rng = site, crew, rng

    def menu(self):
        """The faults that fit this site and these workers. Those that take seconds have little weight."""
        site, with_arguments = self._site, functools.partial
        menu = []
        if site.in_ray:
            menu += [
                ("kill actor", 15, self.kill_actor),
                ("kill actor in compact", 15, self.kill_compacting_actor),
                ("pause actor", 15, self.pause_actor),
            ]
        elif site.folder:
            menu += [("out of space", 3, self.fill_disk), ("torn tail", 2, self.tear)]
        if site.cluster:
            menu.append(("failover", 50, self.fail_over))
        if site.server:
            menu.append(("pause server", 2, self.pause_server))
        if site.proxy:
            menu.append(("drop connections", 4, self.drop_connections))
            for harm, weight in {"drop reply": 8, "swallow reply": 1, "delay request": 4}.items():
                menu.append((harm, weight, with_arguments(self.harm_message, harm)))
        if site.server and site.name not in ("jsonl-s3", "queue-served"):  # those keep their data in memory
            menu.append(("kill server", 1.5, self.kill_server))
        if site.name in ("sqlite-served", "redis-served"):
            for name, number in {"Ctrl-C server": signal.SIGINT, "SIGTERM server": signal.SIGTERM}.items():
                menu.append((name, 1, with_arguments(self.stop_server, number)))
        if site.name == "redis":
            menu += [("out of space", 2, self.fill_redis), ("torn tail", 1, self.tear_redis)]
        return [*self._in_workers(), *map(Fault._make, menu)]

    def _in_workers(self):
        teams = [member.roles for member in self._crew.members]
        anywhere = sorted({"compact", *(kind for team in teams for role in team for kind in role.calls)})
        on_main_threads = sorted({"compact", *(kind for team in teams for kind in _signalled_in(team[0]))})
        for name, weight, inject, kinds in [
            ("kill", 30, self.kill, anywhere),
            ("pause", 8, self.pause, anywhere),
            ("Ctrl-C", 42, self.interrupt, on_main_threads),
            ("SIGTERM", 10, self.terminate, on_main_threads),
        ]:
            for kind in kinds:
                yield Fault(f"{name} in {kind}", weight / len(kinds), functools.partial(inject, kind))

    def _frozen_in(self, kind=None):
        kind = kind or self._rng.choice([*self._crew.workload.progress * 2, "compact"])
        able = [m for m in self._crew.members if kind == "compact" or any(kind in r.calls for r in m.roles)]
        member = self._rng.choice(able)
        self._crew.wake()
        member.freeze_in(kind, self._rng.random())
        return member

    @contextlib.contextmanager
    def _during_a_call(self):
        member = self._frozen_in()
        yield
        member.process.resume()

    def _signalled_in(self, kind, number):
        able = [m for m in self._crew.members if kind in ("compact", *_signalled_in(m.roles[0]))]
        member = self._rng.choice(able)
        self._crew.wake()
        member.signal_in(kind, self._rng.random(), number)
        return member

    def _linger(self):
        """Sometimes for long enough that leases expire and clients give up."""
        self._crew.wake()
        time.sleep(self._rng.choice([0.05, 0.2, 1.5 * LEASE_SECONDS]))

    def kill(self, kind):
        member = self._frozen_in(kind)
        self._crew.dismiss(member)
        self._crew.add(*member.roles)

    def pause(self, kind):
        member = self._frozen_in(kind)
        self._linger()
        member.process.resume()

    def interrupt(self, kind):
        """The worker goes on with the same handle, as in a notebook."""
        self._signalled_in(kind, signal.SIGINT)

    def terminate(self, kind):
        """The worker saves a snapshot in its handler, closes its handle and exits."""
        member = self._signalled_in(kind, signal.SIGTERM)
        wait_for(lambda: member.has_exited, "a worker to exit after SIGTERM")
        self._crew.dismiss(member, excused=False)
        self._crew.add(*member.roles)

    def kill_server(self):
        with self._during_a_call():
            self._site.server.kill()
        self._site.server.start()

    def stop_server(self, number):
        with self._during_a_call():
            psutil.Process(self._site.server.pid).send_signal(number)
        if problem := self._site.server.await_clean_exit():
            raise Stalled(problem)
        self._site.server.start()

    def pause_server(self):
        member = self._frozen_in()
        with self._site.server.paused():
            member.process.resume()
            self._linger()

    def fail_over(self):
        """The replica falls behind first, since one that is up to date would hide what a failover loses."""
        self._crew.await_recovery()
        with self._during_a_call():
            self._site.cluster.hold_replication()
        wrote = self._crew.watch(lambda call: call.kind == "write" and call.ended)
        self._crew.wake()
        happens(wrote, 0.5)
        self._site.cluster.fail_over()

    def drop_connections(self):
        with self._during_a_call():
            return self._site.proxy.drop_connections()

    def harm_message(self, harm):
        self._site.proxy.plan(harm, self._rng.randrange(8))
        self._crew.wake()
        wait_for(lambda: self._site.proxy.is_done, "a message to harm")

    def kill_actor(self):
        actor = self._site.actor_process()
        with self._during_a_call():
            actor.kill()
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
        with self._during_a_call():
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
            self._crew.wake()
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
                member.tell("wake")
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
            self._crew.wake()
            torn = happens(is_torn, 3)
            server.kill()
        server.start()
        return torn

    def fill_redis(self):
        import redis

        failed = self._watch_for_failure()
        with redis.Redis.from_url(self._site.server.url) as client:
            client.config_set("maxmemory", 1)
            self._crew.wake()
            hit = happens(failed, 3)
            client.config_set("maxmemory", 0)
        return hit


def _signalled_in(role):
    return (*role.calls, "take") if role is Reader else role.calls


def _size(file):
    try:
        return file.stat().st_size
    except FileNotFoundError:
        return 0


def _limit_file_size(processes, limit):
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.rlimit(psutil.RLIMIT_FSIZE, (limit, psutil.RLIM_INFINITY))
