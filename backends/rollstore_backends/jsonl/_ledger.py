"""The bookkeeping of one buffer, and the changes to it."""

import itertools
from collections.abc import Iterator

import msgspec

Span = tuple[int, int]
"""From one byte of a file up to another."""

_ITEM_BYTES = 40  # about what a header, a chunk or a span takes besides its content
_CHUNKS_PER_FRAME = 32  # a damaged frame loses them all


class Lines(msgspec.Struct, array_like=True, frozen=True, gc=False):
    """Where the records of a chunk are."""

    start: int
    stop: int
    checksum: int
    hints: bytes | None = None  # None for the lines of other software
    part: str = ""  # on an object store, the object that holds them


class Append(msgspec.Struct, array_like=True, tag="append"):
    position: int
    header: bytes
    chunks: dict[str, Lines | bytes]
    written: Span | None = None  # what it added to the file
    own_checksum: int = 0  # of all that the buffer has added so far


class Keep(msgspec.Struct, array_like=True, tag="keep"):
    chunks: dict[str, Lines | bytes]


class Trim(msgspec.Struct, array_like=True, tag="trim"):
    position: int


class Drop(msgspec.Struct, array_like=True, tag="drop"):
    keys: list[str]


class Offer(msgspec.Struct, array_like=True, tag="offer"):
    """Other software's lines before `span` are in the log, and those in it go in next, as one chunk.

    Stored first, so that all who open the file at once, or after a crash, cut it at the same places.
    """

    span: Span


Change = Append | Keep | Trim | Drop | Offer


class Ledger(msgspec.Struct, array_like=True, tag="ledger", dict=True):
    """Its fields start a journal. The headers and chunks are stored as changes."""

    identity: str  # tells the buffer from one that is made in its place
    end: int = 0  # the file is accounted for up to here
    foreign: list[Span] = []
    offer: Span = (0, 0)
    own_checksum: int = 0
    last: Lines | None = None  # the newest chunk in the file, by which the file is known

    def __post_init__(self) -> None:
        self.headers: dict[int, bytes] = {}
        self.first, self.newest = 1, 0
        self.chunks: dict[str, Lines | bytes] = {}
        self.weight = len(self.foreign) * _ITEM_BYTES  # about the size of `items`

    def items(self) -> Iterator["Item"]:
        """The shortest journal that gives this ledger."""
        yield self
        chunks = iter(self.chunks.items())
        while some := dict(itertools.islice(chunks, _CHUNKS_PER_FRAME)):
            yield Keep(some)
        for position, header in self.headers.items():
            yield Append(position, header, {})

    def holds(self, known: tuple[int, bytes]) -> bool:
        position, header = known
        return self.headers.get(position) == header

    def apply(self, change: Change) -> None:
        if isinstance(change, Append):
            self._append(change)
        elif isinstance(change, Keep):
            self._keep(change.chunks)
        elif isinstance(change, Trim):
            for position in list(itertools.takewhile(change.position.__gt__, self.headers)):
                self.weight -= len(self.headers.pop(position)) + _ITEM_BYTES
            self.first = change.position
        elif isinstance(change, Drop):
            self.weight -= sum(_weight(key, self.chunks.pop(key, b"")) for key in change.keys)
        else:
            self._foreign_until(change.span[1])
            self.offer = change.span

    def _append(self, change: Append) -> None:
        if not self.headers:
            self.first = change.position
        self.headers[change.position], self.newest = change.header, change.position
        self.weight += len(change.header) + _ITEM_BYTES
        self._keep(change.chunks)
        if change.written:
            self._foreign_until(change.written[0])
            self.end, self.own_checksum = change.written[1], change.own_checksum
        for chunk in change.chunks.values():
            if isinstance(chunk, Lines) and not chunk.part:
                self.last = chunk

    def _keep(self, chunks: dict[str, Lines | bytes]) -> None:
        self.chunks.update(chunks)
        self.weight += sum(itertools.starmap(_weight, chunks.items()))

    def foreign_after(self, offset: int, size: int) -> list[Span]:
        """What other software wrote, in a file that now has this size."""
        spans = [*self.foreign, (self.end, size)]
        return [(max(start, offset), stop) for start, stop in spans if stop > max(start, offset)]

    def _foreign_until(self, offset: int) -> None:
        if offset <= self.end:
            return
        if self.foreign and self.foreign[-1][1] == self.end:
            self.foreign[-1] = (self.foreign[-1][0], offset)
        else:
            self.foreign.append((self.end, offset))
            self.weight += _ITEM_BYTES
        self.end = offset


Item = Change | Ledger


def _weight(key: str, chunk: Lines | bytes) -> int:
    content = len(chunk) if isinstance(chunk, bytes) else len(chunk.hints or b"") + len(chunk.part)
    return len(key) + content + _ITEM_BYTES
