"""The keys of the latest writes, by which a repeat is recognised."""

import secrets
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Mapping

from rollstore._format.entries import Key

RECENT_KEYS = 65_536
_OWN = "\0own "
_SPARE = 4096  # for keys that others have appended, or parked, and a handle has not yet seen

Stored = tuple[int, int]
"""The first id of a write, and its count."""


def own_key() -> str:
    """For a write that Rollstore may have to repeat, and to which the user gave no key."""
    return _OWN + secrets.token_urlsafe(9)


def is_own(key: object) -> bool:
    return isinstance(key, str) and key.startswith(_OWN)


class RecentKeys(Mapping[Key, Stored]):
    """Oldest first. In format 1 all keys share one window. From format 2 on, own keys have another."""

    def __init__(self, items: Iterable[tuple[Key, Stored]] = ()) -> None:
        self._users: OrderedDict[Key, Stored] = OrderedDict()
        self._own: OrderedDict[Key, Stored] = OrderedDict()
        for key, stored in items:
            self._window(key)[key] = stored

    def _window(self, key: object) -> OrderedDict[Key, Stored]:
        return self._own if is_own(key) else self._users

    def __contains__(self, key: object) -> bool:
        return key in self._window(key)

    def __getitem__(self, key: Key) -> Stored:
        return self._window(key)[key]

    def __delitem__(self, key: Key) -> None:
        del self._window(key)[key]

    def __len__(self) -> int:
        return len(self._users) + len(self._own)

    def __iter__(self) -> Iterator[Key]:
        return (key for key, _ in self.in_order())

    def in_order(self) -> list[tuple[Key, Stored]]:
        """Ids rise, so they give the order across the two windows."""
        items = [*self._users.items(), *self._own.items()]
        return sorted(items, key=lambda item: item[1][0]) if self._users and self._own else items

    def add(self, key: Key, stored: Stored, version: int) -> None:
        """`version` is the buffer's format."""
        window = self._window(key)
        window[key] = stored
        if version == 1 and len(self) > RECENT_KEYS:
            oldest = min(filter(None, (self._users, self._own)), key=lambda each: next(iter(each.values())))
            oldest.popitem(last=False)
        elif len(window) > RECENT_KEYS:
            window.popitem(last=False)

    def needs_two_windows(self, key: Key) -> bool:
        """Whether, in format 1, own keys would soon cost a user's key its place if this one were added."""
        if len(self) < RECENT_KEYS - _SPARE:
            return False
        return bool(self._users if is_own(key) else self._own) or bool(self._users and self._own)
