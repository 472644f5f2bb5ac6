"""What the backend needs from a kind of storage: the files at a path, and a journal for each buffer."""

import contextlib
from abc import ABC, abstractmethod
from typing import Any

from rollstore import CorruptionError
from rollstore_backends.jsonl._frames import read_frames
from rollstore_backends.jsonl._ledger import Append, Change, Ledger, Lines

FIRST = "first"
"""The slot of the first buffer at a path. That buffer has the file itself."""

LABEL = "buffer.json"
_SLACK = 32 << 10


class Removed(CorruptionError):
    """The buffer was destroyed through another handle."""


class Files(ABC):
    """The file at a path, and beside it a folder with a slot for each buffer."""

    def __init__(self, file: str) -> None:
        self.file, self.folder = file, f"{file}.rollstore"

    def lines_file(self, slot: str) -> str:
        return self.file if slot == FIRST else f"{self.folder}/{slot}/lines.jsonl"

    def locate(self) -> None:  # noqa: B027 (optional)
        """Settle `folder`, where it can have more than one name."""

    def close(self) -> None:  # noqa: B027 (optional)
        """Let go of what is kept between calls."""

    @abstractmethod
    def size(self, file: str) -> int | None:
        """None if there is no such file."""

    @abstractmethod
    def read(self, file: str, start: int = 0, stop: int | None = None) -> bytes:
        """Raises FileNotFoundError. Gives less than was asked for if the file ends sooner."""

    @abstractmethod
    def slots(self) -> list[str]: ...

    @abstractmethod
    def claim(self, slot: str, label: bytes, ledger: Ledger) -> bool:
        """Make a buffer in the slot. False if there is one."""

    @abstractmethod
    def journal(self, slot: str, identity: str) -> "Journal": ...


class Journal:
    """A ledger and the way its changes are kept. This one keeps them only in memory."""

    def __init__(self, files: Files, slot: str, identity: str) -> None:
        self.folder, self.file = f"{files.folder}/{slot}", files.lines_file(slot)
        self.ledger = Ledger(identity)
        self.stored_bytes = 0
        self.damage: str | None = None  # if set, the ledger has only what is intact, for salvage

    def reading(self) -> contextlib.AbstractContextManager[Any]:
        """Inside, `ledger` is up to date and stays still."""
        return contextlib.nullcontext()

    def writing(self) -> contextlib.AbstractContextManager[Any]:
        """As `reading`, and nobody else writes. The methods below are called inside it."""
        return contextlib.nullcontext()

    def commit(self, change: Change) -> None:
        self.ledger.apply(change)

    def append(
        self, header: bytes, placed: dict[str, Lines | bytes], new: dict[str, Lines], data: bytes
    ) -> None:
        """Store `data` and commit. The chunks in `new` count their bytes from the start of `data`."""
        self.commit(Append(self.ledger.newest + 1, header, placed))

    def undo_unfinished(self) -> None:
        """Take the lines of an append that never committed out of the file."""

    def rewrite(self) -> None:
        """Replace the stored changes by the ledger."""

    def destroy(self) -> None:
        """Remove the slot and the lines that the buffer wrote."""

    def free(self, change: Change) -> None:
        """Commit a change that leaves waste. Rewriting only when most is waste keeps the cost constant."""
        self.commit(change)
        if self.stored_bytes > 2 * self.ledger.weight + _SLACK:
            self.rewrite()

    def replay(self, frames: bytes, file: str, offset: int) -> None:
        for item in read_frames(frames):
            if isinstance(item, int):
                self.note_damage(f"{file} is damaged at byte {offset + item}: its checksum does not match")
            elif not isinstance(item, Ledger):
                self.ledger.apply(item)
            elif item.identity == self.ledger.identity:
                self.ledger = item
            else:
                raise self.removed()

    def note_damage(self, what: str) -> None:
        self.damage = self.damage or what

    def refuse_if_damaged(self) -> None:
        if self.damage:
            raise CorruptionError(self.damage)

    def removed(self) -> Removed:
        return Removed(f"the buffer in {self.folder} was removed; open it again")
