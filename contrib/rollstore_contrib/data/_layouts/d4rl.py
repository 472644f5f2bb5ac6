"""D4RL: one array for each field, with `terminals` and `timeouts`."""

from collections.abc import Iterator

from rollstore_contrib.data import Arrays, Layout, Steps

_NEEDED = {"observations", "actions", "rewards", "terminals"}
_OPTIONAL = {"timeouts", "next_observations", "infos", "metadata"}


class D4rl(Layout):
    def read_arrays(self, arrays: Arrays) -> Iterator[Steps] | None:
        if not _NEEDED <= set(arrays) <= _NEEDED | _OPTIONAL or arrays.source.options.axes is not None:
            return None
        if getattr(arrays["terminals"], "shape", ())[1:] not in ((), (1,)):
            return None  # an axis of episodes or environments
        if "metadata" in arrays:
            arrays.source.leave_out("metadata", "describing the policy")
        steps = Arrays({name: arrays[name] for name in arrays if name != "metadata"}, arrays.source)
        return map(Steps, steps.columns())
