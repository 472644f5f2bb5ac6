"""`rollstore backends`: the storage that can be chosen here, and why the rest cannot."""

from typing import Any

from rollstore import _kernels
from rollstore._base.errors import ConfigError
from rollstore._base.secrets import redact
from rollstore._cli.output import AsJson, print_json, printable, show, table
from rollstore._extensions import registry

_SHARED_BY = {"private": "one handle", "process": "one process", "host": "one host", "network": "a network"}
_KERNELS = {
    "compiled": "compiled",
    "numpy": "NumPy, which is slower. An install builds the compiled ones if it finds a C compiler.",
}


def backends(as_json: AsJson = False) -> None:
    """List the backends, the kernels in use, and the plugins that do not load."""
    manager, failures = registry.installed_plugins()
    from_plugins = registry.offered("rollstore_backends", manager, failures)
    offers = registry.merged(registry.backend_entry_points(), from_plugins)
    found = [_describe(name, offers[name]) for name in sorted(offers)]
    broken = sorted(map(redact, failures.values()))
    if as_json:
        print_json({"backends": found, "broken_plugins": broken, "kernels": _kernels.IN_USE})
        return
    rows = [
        (each["name"], _SHARED_BY[each["sharing"]], "yes" if each["durable"] else "no", each["package"])
        for each in found
        if not each["error"]
    ]
    show(table(rows, ["storage_type", "shared by", "durable", "package"]))
    print(f"\nKernels: {_KERNELS[_kernels.IN_USE]}")
    if problems := [each["error"] for each in found if each["error"]] + broken:
        print("\nNot available:", *(f"  {printable(problem)}" for problem in problems), sep="\n")


def _describe(name: str, offers: list[registry.Offer]) -> dict[str, Any]:
    label = f"storage_type {name!r}"
    known = {"name": name, "package": ", ".join(dict.fromkeys(offer.source for offer in offers))}
    try:
        backend: Any = registry.checked_backend(registry.only(offers, label).load(label), name)
        if backend.sharing not in _SHARED_BY:
            raise ConfigError(f"{label} has sharing={backend.sharing!r}: choose from {', '.join(_SHARED_BY)}")
    except ConfigError as error:
        return known | {"sharing": None, "durable": None, "error": redact(str(error))}
    return known | {"sharing": backend.sharing, "durable": backend.durable, "error": None}
