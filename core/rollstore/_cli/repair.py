"""The commands that check a buffer and give its space back."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from typing import Annotated, Any

import typer

from rollstore._api.buffer_argument import argument_config
from rollstore._api.copying import check_destination, restore_snapshot
from rollstore._base.errors import ConfigError, CorruptionError
from rollstore._base.secrets import redact
from rollstore._cli.copying import destination
from rollstore._cli.looking import BufferArgument, NameOption
from rollstore._cli.output import AsJson, print_json, printable
from rollstore._config.config import StorageConfig
from rollstore._engine.opening import no_such_buffer, open_backend
from rollstore._extensions.registry import find_backend
from rollstore._repair import verification
from rollstore._repair.salvage import salvage
from rollstore._repair.verification import Findings, Inspector
from rollstore._sockets.connecting import is_served
from rollstore.plugins import open_argument

_Destination = Annotated[
    str | None,
    typer.Option("--salvage", metavar="DEST", help="Copy the intact records into this new buffer."),
]
_PROBLEMS_SHOWN = 20


def verify(
    buffer: BufferArgument, name: NameOption = None, as_json: AsJson = False, dest: _Destination = None
) -> None:
    """Check the log, the checkpoint and every stored record. Changes nothing; exits with 1 on damage."""
    config = argument_config(buffer, name, {"create": False})
    report: dict[str, Any] = {"name": config.name}
    try:
        with _inspector(config) as inspector:
            findings = verification.verify(inspector)
            report |= _described(findings)
            if dest is not None:
                report["salvage"] = _salvage(inspector, findings, destination(dest, config.name, {}))
    except CorruptionError as error:
        report |= {"intact": False, "problems": [*report.get("problems", []), str(error)]}
    if as_json:
        print_json(report)
    else:
        print(*map(printable, _lines(report)), sep="\n")
    if not report["intact"]:
        raise typer.Exit(1)


def compact(buffer: BufferArgument, name: NameOption = None, as_json: AsJson = False) -> None:
    """Give back the space of records that have left, and of the old log. Safe while the buffer is in use."""
    with open_argument(buffer, name, create=False) as opened:
        opened.compact()
        report = {"name": opened.name, "records": len(opened)}
    if as_json:
        print_json(report)
    else:
        print("Compacted {name!r}: {records:,} records.".format(**report))


@contextlib.contextmanager
def _inspector(config: StorageConfig) -> Iterator[Inspector]:
    if is_served(config) or (config.wrap_in_ray and not config.path):
        raise ConfigError("verify reads the storage itself: give the URL or file that the server was given")
    if config.shards > 1:
        raise ConfigError("verify reads one stored buffer: give a shard's own name, without shards")
    backend, caller = open_backend(config, find_backend(config.storage_type or ""))
    try:
        if backend.sharing == "private":
            raise ConfigError(f"a {config.storage_type!r} buffer stores nothing that could be verified")
        inspector = Inspector(backend, caller)
        if next(inspector.headers(), None) is None:
            raise no_such_buffer(backend, caller)
        yield inspector
    finally:
        caller.call_once(backend.close)


def _described(findings: Findings) -> dict[str, Any]:
    history = findings.history
    return {
        "intact": not findings.problems,
        "problems": findings.problems,
        "log_entries": len(history.log),
        "records": history.state.records.table.count if history.whole else None,
        "damaged_records": findings.damaged_records,
        "unknown_after": None if history.whole else history.state.position,
    }


def _salvage(inspector: Inspector, findings: Findings, dest: StorageConfig) -> dict[str, Any]:
    check_destination(dest)
    with tempfile.TemporaryDirectory(prefix="rollstore-") as folder:
        snapshot = os.path.join(folder, "salvaged")
        saved = salvage(inspector, findings.history, snapshot)
        restore_snapshot(snapshot, dest).close()
    return {"path": redact(dest.path), "name": dest.name} | saved._asdict()


def _lines(report: dict[str, Any]) -> Iterator[str]:
    problems = report["problems"]
    if not problems:
        yield "{name!r} is intact: {records:,} records, {log_entries:,} log entries.".format(**report)
    else:
        yield f"{report['name']!r} is damaged:"
        yield from (f"  {problem}" for problem in problems[:_PROBLEMS_SHOWN])
        if len(problems) > _PROBLEMS_SHOWN:
            yield f"  and {len(problems) - _PROBLEMS_SHOWN:,} more, which --json lists"
    if saved := report.get("salvage"):
        yield "Salvaged {records:,} records into {name!r} at {path}.".format(**saved)
        if saved["without_metadata"]:
            yield f"{saved['without_metadata']:,} of them lost their priority, version, group and episode."
        if saved["without_a_field"]:
            yield f"{saved['without_a_field']:,} of them lost a field. Those that were unread are set aside."
        if report["unknown_after"] is not None:
            yield (
                f"Of what happened after log entry {report['unknown_after']}, only the writes are known. "
                "Records that were acknowledged, deleted or evicted since then may be back, ids may differ, "
                "later changes to priorities, settings and marks are lost, and updated fields may have "
                "older values."
            )
