"""The `demo` command. Every start of `rollstore` imports this module, so the work is imported late."""

import json
import signal
import sys
from typing import Annotated, Any

import typer

from rollstore.plugins import hookimpl, require

_STEPS, _MODEL = 100_000, "distilbert/distilgpt2"


@hookimpl
def rollstore_commands(app: typer.Typer) -> None:
    app.command()(demo)


def demo(
    storage: Annotated[
        str | None,
        typer.Option(help="A URL, path or config file. By default, a temporary SQLite file.", metavar="URL"),
    ] = None,
    ray: Annotated[bool, typer.Option("--ray", help="Host the buffer in a running Ray cluster.")] = False,
    steps: Annotated[int, typer.Option(min=10_000, help="How many steps to collect.")] = _STEPS,
    as_json: Annotated[bool, typer.Option("--json", help="Print the result as JSON.")] = False,
    llm: Annotated[bool, typer.Option("--llm", help="Train a small language model by GRPO instead.")] = False,
    model: Annotated[
        str, typer.Option(help="With --llm: a causal model on Hugging Face, or its folder.", metavar="NAME")
    ] = _MODEL,
) -> None:
    """Learn CartPole through a buffer, kill two processes on the way, and count what was lost."""
    if (steps != _STEPS and llm) or (model != _MODEL and not llm):
        raise typer.BadParameter("--model goes only with --llm, and --steps only without it")
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # so that it cleans up
    if llm:
        _language_model_demo(model, storage, ray, as_json)
        return
    require("gymnasium", "rollstore demo")
    from rollstore_contrib.demo._run import run

    result = run(storage, steps, ray)
    print(json.dumps(result) if as_json else _summary(result))
    if result["lost"] or result["altered"]:
        raise typer.Exit(1)


def _language_model_demo(model: str, storage: str | None, in_ray: bool, as_json: bool) -> None:
    for module in ("transformers", "torch"):
        require(module, "rollstore demo --llm")
    from rollstore_contrib.demo.llm._run import run, summary

    result = run(model, storage, in_ray)
    print(json.dumps(result) if as_json else summary(result))
    if result["lost"] or result["trained_twice"] or result["changed_steps"]:
        raise typer.Exit(1)


def _summary(result: dict[str, Any]) -> str:
    return (
        "Mean return {mean_return:.1f} over {episodes} greedy episodes of the saved policy (at most 500).\n"
        "Records, checked against the collectors' own logs:\n"
        "  {written:,} written, {delivered:,} delivered, {lost:,} lost, {altered:,} altered\n"
        "  {redelivered:,} that the killed learner held were delivered again"
    ).format(**result)
