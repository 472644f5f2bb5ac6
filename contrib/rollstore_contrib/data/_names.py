"""Which column of a source is which field."""

import difflib
import fnmatch
import functools
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from rollstore import ConfigError

_OBSERVATIONS = ["obs", "observation", "ob", "state", "s"]
_USUAL = {
    "obs": [*_OBSERVATIONS, "currentstate", "currentobs", "currentobservation"],
    "action": ["action", "act", "ac", "a"],
    "reward": ["reward", "rew", "r"],
    "next_obs": [
        *(form.format(name) for name in _OBSERVATIONS for form in ("next{}", "new{}", "{}next", "{}prime")),
        *("obs2", "obstp1"),
    ],
    "terminated": ["terminated", "termination", "terminal", "isterminal", "isterminated"],
    "truncated": ["truncated", "truncation", "timeout", "istruncated", "timelimittruncated"],
    "done": ["done", "isdone", "islast", "d"],
    "episode": [
        *(
            "episode",
            "episodeid",
            "epsid",
            "epid",
            "episodeindex",
            "episodeidx",
            "episodenumber",
            "episodeno",
        ),
        *("episodenum", "ep", "trajectory", "trajectoryid", "trajid"),
    ],
}
_FIELD_OF = {
    name + plural: field for field, names in _USUAL.items() for name in names for plural in ("s", "")
}
_ACTORS = {"policy", "policyid", "moduleid", "agent", "agentid", "agentindex", "env", "envid", "envindex"}
_COMPONENT = re.compile(r"(.{1,80}?)[\s_.\[(-]{0,3}(\d{1,6})[\])]?\s*", re.ASCII)

VALUES = ("obs", "action", "reward", "next_obs")
FLAGS = ("terminated", "truncated", "done")
METADATA = {name: f"_{name}" for name in ("episode", "group", "group_size", "version", "priority")}
"""The arguments of `write`, and the columns that hold them in exported files."""
MARKS = {"episode_start": "_episode_start", "final_row": "_final_row"}
"""Fields that only say where episodes lie, and the columns that hold them between the two passes."""
START, FINAL = MARKS.values()
NONE = "-"
"""In a mapping: no column gives this field."""
_AFTER_S = ("sp", "s2", "ns")  # beside a state of another name they could mean anything


class Choice(NamedTuple):
    columns: tuple[str, ...]
    stacked: bool = False  # one column for each component

    def __str__(self) -> str:
        many = len(self.columns) > 3
        return f"{self.columns[0]} ... {self.columns[-1]}" if many else ", ".join(self.columns)


@functools.lru_cache(maxsize=1024)
def plain_name(name: str) -> str:
    return re.sub(r"[\W_]", "", str(name).casefold().replace("'", "prime"))


def natural_order(path: str) -> list[Any]:
    """So that part-2 comes before part-10."""
    return [int(part) if index % 2 else part for index, part in enumerate(re.split("([0-9]{1,99})", path))]


def root_of(field: str) -> str:
    """ "obs.image" is a part of obs."""
    root = field.partition(".")[0]
    return root if root in VALUES else field


def usual_field(name: str) -> str | None:
    return _FIELD_OF.get(plain_name(name))


def is_usual(name: str) -> bool:
    match = _COMPONENT.fullmatch(name)
    return usual_field(name) is not None or bool(match and usual_field(match[1]) in VALUES)


def actor_columns(names: Iterable[str]) -> list[str]:
    """The columns that tell apart the agents or environments whose steps share a file."""
    return [name for name in names if plain_name(name) in _ACTORS]


def _components(names: Iterable[str]) -> dict[str, dict[int, str]]:
    found: dict[str, dict[int, str]] = {}
    for name in names:
        if match := _COMPONENT.fullmatch(str(name)):
            found.setdefault(plain_name(match[1]), {})[int(match[2])] = name
    return found


def _stack(parts: dict[int, str]) -> Choice:
    order = sorted(parts)
    for index, expected in zip(order, range(min(order[0], 1), len(order) + 1), strict=False):
        if index != expected:
            raise ValueError(f"component {expected} is missing before the column {parts[index]!r}")
    return Choice(tuple(parts[index] for index in order), stacked=True)


def given_choices(mapping: Mapping[str, str | Sequence[str]], names: Sequence[str]) -> dict[str, Choice]:
    """What `--map` asks for. It may name a column, several, a pattern, or a nested part."""
    choices = {}
    for field, wanted in mapping.items():
        if wanted == NONE and NONE not in names:
            choices[field] = Choice(())
        elif isinstance(wanted, str) and (wanted in names or "," not in wanted):
            choices[field] = _given_choice(field, wanted, names)
        else:
            listed = wanted.split(",") if isinstance(wanted, str) else wanted
            parts = [_given_choice(field, each.strip(), names) for each in listed]
            choices[field] = Choice(tuple(column for part in parts for column in part.columns), stacked=True)
    return choices


def _given_choice(field: str, wanted: str, names: Sequence[str]) -> Choice:
    if wanted in names or wanted.partition(".")[0] in names:
        return Choice((wanted,))
    if "*" in wanted and (matching := fnmatch.filter(names, wanted)):
        return Choice(tuple(matching), stacked=True)
    if len(alike := [name for name in names if plain_name(name) == plain_name(wanted)]) == 1:
        return Choice((alike[0],))
    if parts := _components(names).get(plain_name(wanted)):
        return _stack(parts)
    hint = "".join(f" Did you mean {name!r}?" for name in difflib.get_close_matches(wanted, names, 1))
    raise ConfigError(f"--map {field}={wanted}: no such column among {', '.join(names[:50])}.{hint}")


def _parts(names: Iterable[str], field: str) -> dict[str, Choice]:
    """Columns such as "obs.pos" and "obs.vel", as flattening a nested record gives them."""
    split = [(name, *name.partition(".")) for name in names]
    parts = [(name, root, rest) for name, root, _, rest in split if usual_field(root) == field and rest]
    if field == "reward" or field not in VALUES or len({root for _, root, _ in parts}) > 1:
        return {}
    return {f"{field}.{rest}": Choice((name,)) for name, _, rest in parts}


def holds_transitions(names: Sequence[str], given: Mapping[str, Choice]) -> bool:
    fields = {*map(usual_field, names), *map(_FIELD_OF.get, _components(names))}
    fields |= {field for field in VALUES if _parts(names, field)}
    fields -= {field for field, choice in given.items() if not choice.columns}
    fields |= {root_of(field) for field, choice in given.items() if choice.columns}
    return "obs" in fields and bool(fields & {"action", "next_obs"})


def _next_parts(choices: Mapping[str, Choice], free: Sequence[str]) -> dict[str, Choice]:
    """For an obs that is made of several columns, those of the same names with "next"."""
    by_name = {plain_name(name): name for name in free}
    found = {}
    for field, choice in choices.items():
        if root_of(field) == "obs":
            forms = [(f"next{name}", f"{name}next") for name in map(plain_name, choice.columns)]
            columns = [by_name.get(before) or by_name.get(after) for before, after in forms]
            if not all(columns):
                return {}
            found[f"next_{field}"] = Choice(tuple(map(str, columns)), choice.stacked)
    return found


def usual_choices(names: Sequence[str], given: Mapping[str, Choice]) -> dict[str, Choice]:
    """The given choices, and one for each other field whose column has a usual name."""
    taken = {column for choice in given.values() for column in choice.columns}
    free = [name for name in names if name not in taken]
    stacks = _components(free)
    choices = dict(given)
    for field in (field for field in _USUAL if field not in map(root_of, given)):
        single = [name for name in free if usual_field(name) == field]
        if field == "obs":
            single = [name for name in single if name.removesuffix("_") not in set(single) - {name}]
        if field == "next_obs" and "obs" in choices:
            single = [name for name in single if name not in choices["obs"].columns]
            single = [name for name in free if name == f"next_{choices['obs']}"] or single
            single = single or [name for name in free if name == f"{choices['obs']}_"]
            if plain_name(str(choices["obs"])) == "s":
                single = single or [name for name in free if plain_name(name) in _AFTER_S]
        numbered = [parts for base, parts in stacks.items() if _FIELD_OF.get(base) == field]
        numbered = [parts for parts in numbered if field in VALUES and min(parts) <= 1]
        # A full word is surer than a letter, and the field's own name is surest.
        single = [name for name in single if len(plain_name(name)) > 1] or single
        found = [Choice((name,)) for name in ([field] if field in single else single)]
        found = found or [_stack(parts) for parts in numbered]
        if len(found) > 1:
            raise ValueError(
                f"both {found[0]} and {found[1]} could be {field}: choose with --map {field}=COLUMN"
            )
        if found:
            choices[field] = found[0]
        else:
            choices |= _parts(free, field) or (_next_parts(choices, free) if field == "next_obs" else {})
    if "obs" not in given and "next_obs" not in choices:
        columns = choices["obs"].columns if "obs" in choices else ()
        if [name.casefold() for name in columns] == ["obs1", "obs2"]:
            choose = f"choose with --map obs={columns[0]} or --map obs={','.join(columns)}"
            raise ValueError(f"{columns[1]} could be next_obs or a part of obs: {choose}")
    choices = {field: choice for field, choice in choices.items() if choice.columns}
    if {"terminated", "truncated"} <= choices.keys():
        choices.pop("done", None)
    return choices
