"""`rollstore check`."""

import dataclasses
import json
import os
import tempfile
from typing import Annotated

import typer

_STYLES = {"passed": "green", "failed": "bold red", "skipped": "yellow"}


def check(
    storage: Annotated[str, typer.Argument(help="A URL, a path or a config file.", show_default=False)],
    deep: Annotated[bool, typer.Option("--deep", help="Test for minutes instead of seconds.")] = False,
    seed: Annotated[int, typer.Option(min=0, help="Another seed tries other calls.")] = 0,
    only: Annotated[list[str] | None, typer.Option(help="Test just this guarantee; may be repeated.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON instead of a table.")] = False,
) -> None:
    """Test that a storage keeps Rollstore's guarantees. Existing buffers are not touched."""
    from rich.console import Console
    from rich.table import Column, Table
    from rich.text import Text

    from rollstore import testing

    with Console(stderr=True).status("Checking") as status, tempfile.TemporaryDirectory() as folder:
        os.environ.setdefault("HYPOTHESIS_STORAGE_DIRECTORY", folder)  # or it litters the working directory
        report = testing.check(
            storage,
            deep=deep,
            seed=seed,
            only=only or None,
            on_result=lambda result: status.update(f"Checking: {result.guarantee} {result.outcome}"),
        )
    if as_json:
        print(json.dumps({"passed": report.passed, **dataclasses.asdict(report)}, indent=2))
    else:
        table = Table(Column("Guarantee", no_wrap=True), Column("Result", no_wrap=True), "Promise", box=None)
        for result in report.results:
            promise = Text(result.promise)
            if result.detail and result.outcome != "failed":  # failures follow in full
                promise.append(f" ({result.detail})", "dim")
            table.add_row(result.guarantee, Text(result.outcome, _STYLES[result.outcome]), promise)
        Console().print(table)
        print(f"\n{report}")
    if not report.passed:
        raise typer.Exit(1)
