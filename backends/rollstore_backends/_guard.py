"""Lets a backend refuse, in the same atomic step as an append, a log that the handle has not read."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from rollstore import Backend, Chunk

Page = Sequence[tuple[int, bytes]]
Ranges = Mapping[str, tuple[Sequence[int], Sequence[int]]]
_CHUNKS_OF_A_SLOW_WRITE = 16  # 4 MB


class LogChanged(Exception):
    """The log failed the guard, and nothing was stored."""


@dataclass(slots=True)
class Guard:
    """The header that the log must hold for an append to go ahead."""

    position: int
    header: bytes
    may_be_trimmed: bool
    """It was seen earlier in this call, so a log that now starts after it passes too."""
    page: Page
    """What is known of the log from `position` on."""

    def allows(self, page: Page) -> bool:
        """`page` is the log from `position` on."""
        if page and page[0][0] > self.position:
            return self.may_be_trimmed
        return bool(page) and page[0] == (self.position, self.header)

    def page_ends_before(self, position: int) -> bool:
        return self.page[-1][0] + 1 == position


class GuardedBackend(Backend):
    """While `_guard` is set, an append must check it, and raise LogChanged if the log fails it.

    The guard is no argument, so that every write still passes through a subclass's `append_and_read`.
    """

    _guard: Guard | None = None
    _was_refused = False

    def append_after(
        self, known: tuple[int, bytes], header: bytes, chunks: Mapping[str, Chunk], limit: int
    ) -> Page | None:
        # On a busy buffer `known` could be trimmed during every attempt at a slow write, so those look first.
        looks_first = self._was_refused or len(chunks) > _CHUNKS_OF_A_SLOW_WRITE
        self._was_refused = True
        if looks_first and list(self.headers(known[0], 1)) != [known]:
            return None
        page: Page | None
        try:
            self._guard = Guard(known[0], known[1], looks_first, [known])
            page = self.append_and_read(header, chunks, known[0], limit)
        except LogChanged:
            self._guard = None  # `headers` has the last word, since a subclass may store them in another form
            page = super().append_after(known, header, chunks, limit)
        finally:
            self._guard = None
        self._was_refused = page is None
        return page
