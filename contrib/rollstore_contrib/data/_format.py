"""What a file format implements, and what it is given."""

import codecs
import dataclasses
import io
import itertools
import re
from collections.abc import Generator, Iterable, Iterator
from typing import IO, Any

from rollstore import Batch, ConfigError, RollstoreError
from rollstore_contrib.data._limits import Limits
from rollstore_contrib.data._report import ImportReport, add_once

_UNDECODED = re.compile("[\udc80-\udcff]")
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


class DataError(RollstoreError, ValueError):
    """A source is broken or ambiguous, or the data cannot be put in the format asked for."""


@dataclasses.dataclass(frozen=True)
class Options:
    """What the user asked of the readers, and where they say what they inferred."""

    report: ImportReport
    limits: Limits
    format: str | None = None
    table: str | None = None
    query: str | None = None
    encoding: str | None = None
    decimal: str | None = None


class Source:
    """One file that is being imported: `file` is binary, seekable and already decompressed."""

    def __init__(self, name: str, file: IO[bytes], options: Options) -> None:
        self.name = name
        self.file = file
        self.line = 0  # errors name it, where it is not 0
        self.options = options
        self.unit = "line"  # what `line` counts

    def lines(self, size: int | None = None) -> Generator[str]:
        """The text from its start, a line at a time, with line ends as they are. Keeps `line` up to date.

        With `size`, a longer line comes in pieces of that many characters.
        """
        if size is not None:
            yield from self._pieces(size)
            return
        limits = self.options.limits
        pieces = self._pieces(limits.line_bytes + 1)
        for number in itertools.count(1):
            self.line = number  # before the read, which may fail
            if not (text := next(pieces, "")):
                self.line = number - 1
                return
            limits.check("line_bytes", len(text), "the line")
            yield text

    def note(self, sentence: str) -> None:
        """Tell the user what was inferred."""
        add_once(self.options.report.inferred, sentence)

    def warn(self, sentence: str) -> None:
        """Tell the user of something that may be wrong."""
        add_once(self.options.report.warnings, f"{self.name}: {sentence}")

    def _pieces(self, size: int) -> Generator[str]:
        """Lines, of which the long ones come in pieces of `size` characters."""
        encoding = self.options.encoding or self._encoding()
        guessed = encoding == "utf-8-sig" and not self.options.encoding
        self.file.seek(0)
        reader = io.TextIOWrapper(self.file, encoding, "surrogateescape" if guessed else "strict", "")
        seen: set[str] = set()
        try:
            while text := reader.readline(size):
                yield self._repaired(text, seen) if guessed and not text.isascii() else text
        finally:
            if not self.file.closed:
                reader.detach()  # or it would close the file

    def _encoding(self) -> str:
        self.file.seek(0)
        head = self.file.read(4)
        for mark, encoding in _BYTE_ORDER_MARKS.items():
            if head.startswith(mark):
                return encoding
        zeros = [byte == 0 for byte in head]
        if zeros in ([False, True] * 2, [True, False] * 2):
            return "utf-16-be" if zeros[0] else "utf-16-le"
        return "utf-8-sig"

    def _repaired(self, text: str, seen: set[str]) -> str:
        """Excel saves in the Windows code page. A file that mixes it with UTF-8 is damaged."""
        rest, undecoded = _UNDECODED.subn("", text)
        seen.update(["windows"] * bool(undecoded), ["utf-8"] * (not rest.isascii()))
        if len(seen) > 1:
            raise ValueError("the text is partly not UTF-8; name its encoding with --encoding")
        if not undecoded:
            return text
        self.warn("it is not UTF-8 and was read as Windows-1252; --encoding names another.")
        return text.encode(errors="surrogateescape").decode("cp1252")


class Format:
    """A file format. Subclass it, and register the class through the `rollstore_formats` hook."""

    suffixes: tuple[str, ...] = ()
    """How the names of its files end, such as ".csv"."""

    def read(self, source: Source) -> Iterable[Any]:
        """Yield records, or a `Batch` for many at once. What it raises is reported with the file and line."""
        raise ConfigError(f"the format {type(self).__name__} can be exported but not imported")

    def write(self, batches: Iterator[Batch], file: IO[bytes]) -> None:
        """Write the batches, oldest first. The file gets its final name only if this returns."""
        raise ConfigError(f"the format {type(self).__name__} can be imported but not exported")
