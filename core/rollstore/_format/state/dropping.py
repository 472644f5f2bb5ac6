"""Counts the records that a subscription never gets to acknowledge, by the reason."""

from collections.abc import Collection
from typing import Literal, get_args

from rollstore._format.state.subscriptions import Subscription

DropReason = Literal[
    "stale", "filtered", "evicted", "replaced", "late", "incomplete", "failed", "lacking_fields", "discarded",
    "used_up", "deleted",
]  # fmt: skip
DROP_REASONS: tuple[DropReason, ...] = get_args(DropReason)
AsideReason = Literal["unknown", "failed", "incomplete", "lacking_fields", "discarded"]
ASIDE_REASONS: tuple[AsideReason, ...] = get_args(AsideReason)  # checkpoints store the places in it


class Dropping:
    """Whatever stops being unread inside the block was dropped for this reason, unless an inner block has
    counted it already.
    """

    __slots__ = ("_before", "_reason")

    def __init__(self, subscriptions: Collection[Subscription], reason: DropReason) -> None:
        self._before = [(each, each.unread_or_dropped()) for each in subscriptions]
        self._reason = reason

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        for subscription, before in self._before:
            if count := before - subscription.unread_or_dropped():
                subscription.dropped[self._reason] = subscription.dropped.get(self._reason, 0) + count
