"""The calls of `summary` and `clear`, which are the same for threads and for asyncio."""

from typing import Any

from rollstore._base.arguments import field_name
from rollstore._base.errors import MissingFieldError
from rollstore._engine import commands
from rollstore._engine.interface import Engine
from rollstore._records.moments import summary_of
from rollstore._selection.where import parse_where


def summary(engine: Engine, field: Any, where: Any) -> dict[str, Any]:
    command = commands.Summarize(field_name("field", field), parse_where(where))
    had_records = not command.where and engine.execute(commands.Size())
    moments = engine.execute(command)
    if moments is None and had_records and engine.execute(commands.Size()):
        raise MissingFieldError(f"no stored record has a value in the field {field!r}")
    return summary_of(moments)


def clear(engine: Engine) -> int:
    # By id, so that a call which is repeated after a lost reply removes nothing newer.
    ids = engine.execute(commands.ListPresent())
    return engine.execute(commands.Delete(ids)) if len(ids) else 0
