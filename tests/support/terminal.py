"""Runs `rollstore` commands as people type them."""

import contextlib
import io
import json
import os
import shlex
import subprocess
import sys
from typing import NamedTuple
from unittest import mock

from rollstore._cli import main


class Outcome(NamedTuple):
    code: int
    out: str
    err: str


def typed(line):
    """In this process, which saves the second that a start takes. There is no terminal to ask on."""
    out, err = io.StringIO(), io.StringIO()
    with (
        mock.patch.multiple(sys, argv=shlex.split(line), stdin=io.StringIO(), excepthook=sys.excepthook),
        mock.patch.dict(os.environ, COLUMNS="200"),
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(err),
    ):
        try:
            main()
        except SystemExit as exit:
            return Outcome(exit.code or 0, out.getvalue(), err.getvalue())
    raise AssertionError("a command ends by exiting")


def succeeds(line):
    outcome = typed(line)
    assert outcome.code == 0, outcome.err
    return outcome.out


def result_of(line):
    return json.loads(succeeds(f"{line} --json"))


def fails(line, code=1):
    outcome = typed(line)
    assert (outcome.code, outcome.out) == (code, ""), outcome
    return outcome.err


def on_terminal(line, answer):
    """In a process of its own, whose input is a terminal."""
    keyboard, terminal = os.openpty()
    try:
        os.write(keyboard, answer.encode())
        command = [sys.executable, "-m", *shlex.split(line)]
        done = subprocess.run(command, stdin=terminal, capture_output=True, text=True, timeout=120)
    finally:
        os.close(keyboard)
        os.close(terminal)
    return Outcome(done.returncode, done.stdout, done.stderr)
