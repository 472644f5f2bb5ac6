"""Joins the running cluster, and names, finds and places the actors in it."""

import contextlib
import os
import re
import secrets
import sys
import time
from collections.abc import Iterator
from typing import Any
from urllib.parse import quote, unquote

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from rollstore._base.errors import BackendError, ConfigError, RollstoreError
from rollstore._ray.actor import RollstoreActor
from rollstore._ray.packing import pack
from rollstore._ray.transport import RayTransport
from rollstore._service.connection import RESTART_SECONDS, tell
from rollstore._service.messages import Address, HasOpen, Plan, Stop

_OWN_NAMESPACE = "rollstore"
_ACTOR_NAME = re.compile(r"rollstore(?:-(\d+))?:(.*)")
_HOW_TO_START = (
    "call ray.init() first, or start one with `ray start --head`, or set RAY_ADDRESS to a running one"
)


def connect(namespace: str | None, inherited: bool) -> str:
    """`inherited` says that Ray was already running in the process from which this one was forked."""
    if not ray.is_initialized():
        if os.environ.get("RAY_ADDRESS") == "local":
            raise ConfigError(
                f"RAY_ADDRESS=local asks for a new cluster, and Rollstore starts none: {_HOW_TO_START}"
            )
        try:
            # With a name, since an anonymous namespace would hide the actor from the next program.
            ray.init(address="auto", namespace=_OWN_NAMESPACE, ignore_reinit_error=True)
        except ConnectionError as error:
            raise ConfigError(f"wrap_in_ray=True needs a running Ray cluster: {_HOW_TO_START}") from error
    elif inherited or _has_lost_its_threads():
        raise ConfigError("Ray does not work in a forked process: start it with 'spawn', or as a Ray task")
    return namespace or str(ray.get_runtime_context().namespace)


def _has_lost_its_threads() -> bool:
    """Shows a fork that came before Rollstore was imported. Ray has no public way to ask."""
    worker = getattr(sys.modules.get("ray._private.worker"), "global_worker", None)
    listener = getattr(worker, "listener_thread", None)
    return listener is not None and not listener.is_alive()


def this_node() -> str:
    return str(ray.get_runtime_context().get_node_id())


def actor_name(name: str, shard: int) -> str:
    return f"rollstore{f'-{shard}' if shard else ''}:{quote(name)}"


def find_actor(name: str, shard: int, namespace: str | None) -> Any:
    try:
        return ray.get_actor(actor_name(name, shard), namespace)
    except ValueError:
        return None


def all_actors() -> list[tuple[str, str, int]]:
    """The namespace, the buffer's name and the shard of each."""
    listed = ray.util.list_named_actors(all_namespaces=True)
    matches = ((each["namespace"], _ACTOR_NAME.fullmatch(each["name"])) for each in listed)
    return sorted((namespace, unquote(match[2]), int(match[1] or 0)) for namespace, match in matches if match)


def running_actors(namespace: str | None) -> list[tuple[str, int]]:
    """The buffer's name and the shard of each."""
    return [(name, shard) for its_namespace, name, shard in all_actors() if its_namespace == namespace]


def holders_of(file: str) -> Iterator[tuple[str, str]]:
    """The buffer's name and the namespace of each actor that has this file open."""
    for each in ray.util.list_named_actors(all_namespaces=True):
        if match := _ACTOR_NAME.fullmatch(each["name"]):
            name = unquote(match[2])
            with contextlib.suppress(ValueError, RollstoreError):  # it has just stopped
                if tell(RayTransport(ray.get_actor(each["name"], each["namespace"]), name), HasOpen(file)):
                    yield name, each["namespace"]


def start_actors(plan: Plan) -> Any:
    """Returns the actor of the first shard. It is named last, so whoever finds it finds the others too."""
    config, here = plan.config, this_node()
    needs_this_node = plan.factory.sharing in ("process", "host")
    nodes = [here] if needs_this_node or config.shards == 1 else _nodes_for_shards()
    for shard in reversed(range(config.shards)):
        actor = (
            ray.remote(RollstoreActor)
            .options(
                name=actor_name(config.name, shard),
                namespace=config.ray_namespace,
                get_if_exists=True,
                lifetime="detached",
                num_cpus=0,
                memory=1 << 20,  # Ray ignores the soft affinity of an actor that asks for nothing
                enable_task_events=False,  # they cost a good part of each call
                max_restarts=-1,
                max_task_retries=0,  # clients repeat their calls themselves, in ways that are safe
                max_concurrency=1_000_000,  # however many wait, a writer gets in
                scheduling_strategy=NodeAffinitySchedulingStrategy(
                    nodes[shard % len(nodes)], soft=not needs_this_node
                ),
            )
            .remote(pack(plan._replace(shard=shard)))
        )
    return actor


def _nodes_for_shards() -> list[str]:
    """From a random start, so that several buffers do not all favour the same nodes."""
    nodes = [node["NodeID"] for node in ray.nodes() if node["Alive"]]
    start = secrets.randbelow(len(nodes))
    return nodes[start:] + nodes[:start]


def stop_actors(name: str, namespace: str | None, address: Address | None) -> bool:
    """With an `address`, it refuses to stop a buffer of this name that is on other storage."""

    def running() -> list[Any]:
        found = (
            find_actor(name, shard, namespace) for each, shard in running_actors(namespace) if each == name
        )
        return [actor for actor in found if actor is not None]

    actors = running()
    for actor in actors:
        with contextlib.suppress(BackendError):
            tell(RayTransport(actor, name), Stop(address))
    for actor in actors:
        ray.kill(actor)
    deadline = time.monotonic() + RESTART_SECONDS
    while set(running()) & set(actors):  # the name is free for the next opener when this returns
        if time.monotonic() > deadline:
            raise BackendError(f"Ray did not stop the actor of {name!r} within {RESTART_SECONDS:g} s")
        time.sleep(0.02)
    return bool(actors)
