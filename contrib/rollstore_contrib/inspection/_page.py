"""The report as one HTML page. All that users stored goes through `escape`."""

import base64
import hashlib
from collections.abc import Iterator
from html import escape
from importlib import resources
from string import Template
from typing import Any

from rich.filesize import decimal

from rollstore_contrib.inspection import _plots
from rollstore_contrib.inspection._summary import MAX_FIELDS, Field, Shown, Summary

_LENGTH_PLOTS = 6
_SCRIPT = """
const records = [...document.querySelectorAll("details")];
document.querySelector("input").addEventListener("input", ({ target }) => {
  const wanted = target.value.toLowerCase();
  for (const record of records) record.hidden = !record.textContent.toLowerCase().includes(wanted);
  document.querySelector("output").value = records.filter((record) => !record.hidden).length;
});
"""


def page(stats: dict[str, Any], summary: Summary) -> str:
    template = resources.files(__package__).joinpath("_page.html").read_text(encoding="utf-8")
    return Template(template).substitute(
        name=escape(stats["name"]),
        facts="".join(f"<li><b>{value}</b> {label}" for label, value in _facts(stats, summary)),
        plots="\n".join(filter(None, _figures(summary))) or "<p>The buffer holds no records.",
        fields="\n".join(_field(name, field) for name, field in summary.fields.items()),
        fields_title=f"The first {MAX_FIELDS} fields" if len(summary.fields) == MAX_FIELDS else "Fields",
        shown=len(summary.sample),
        count=f"{summary.count:,}",
        records="\n".join(map(_record, summary.sample)),
        script=_SCRIPT,
        script_hash=base64.b64encode(hashlib.sha256(_SCRIPT.encode()).digest()).decode(),
    )


def _facts(stats: dict[str, Any], summary: Summary) -> Iterator[tuple[str, str]]:
    yield "records", f"{summary.count:,}"
    yield "payload", decimal(stats["bytes"])
    if stats["groups"] != stats["size"]:
        yield "groups", f"{stats['groups']:,}"
    if summary.episode_lengths.count:
        yield "finished episodes", f"{summary.episode_lengths.count:,}"
    yield from ((f"{name} so far", f"{total:,}") for name, total in stats["totals"].items() if total)


def _figures(summary: Summary) -> Iterator[str]:
    yield _plots.histogram("Reward", summary.rewards)
    yield _plots.line("Reward in order of writing", "mean of neighbouring records, by id", *summary.trend())
    if summary.rewards.count:
        yield _plots.histogram("Episode return", summary.episode_returns)
    yield _plots.histogram("Episode length", summary.episode_lengths)
    varying = [
        (name, field) for name, field in summary.fields.items() if field.lengths.low < field.lengths.high
    ]
    for name, field in varying[:_LENGTH_PLOTS]:
        yield _plots.histogram(f"Length of {name}", field.lengths)
    yield _plots.histogram("Version", summary.versions)
    yield _plots.histogram("Priority", summary.priorities)


def _field(name: str, field: Field) -> str:
    bounds = dict.fromkeys((field.lengths.low, field.lengths.high)) if field.lengths.count else {}
    cells = name, field.types(), " to ".join(f"{bound:,.0f}" for bound in bounds), f"{field.records:,}"
    return "<tr>" + "".join(f"<td>{escape(cell)}" for cell in cells)


def _record(record: Shown) -> str:
    title = " ".join(f"<span>{name} <b>{escape(text)}</b></span>" for name, text in record.metadata.items())
    glimpse = max((text for _, text in record.fields), key=len, default="")[:160]
    fields = "\n".join(f"<dt>{escape(name)}</dt> <dd>{escape(text)}</dd>" for name, text in record.fields)
    return f"<details><summary>{title} <i>{escape(glimpse)}</i></summary>\n<dl>{fields}</dl></details>"
