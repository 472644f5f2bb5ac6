"""What a file format implements, and what it is given."""

import codecs
import dataclasses
import io
import re
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from typing import IO, Any

from rollstore import Batch, ConfigError, RollstoreError
from rollstore_contrib.data import _cells
from rollstore_contrib.data._limits import Limits
from rollstore_contrib.data._report import ImportReport, add_once

_ENCODINGS = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")
_SCAN_BYTES = 1 << 16
_UP_TO_OTHER_BYTE = re.compile(rb"[\0-\x7f]*[^\n]*")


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
    mapping: Mapping[str, str | Sequence[str]] = dataclasses.field(default_factory=dict)
    done_means: str | None = None
    episodes_from: str | None = None
    axes: str | None = None
    partial: bool = False
    layouts: Mapping[str, Any] = dataclasses.field(default_factory=dict)


class Source:
    """One file that is being imported: `file` is binary, seekable and already decompressed."""

    def __init__(self, name: str, file: IO[bytes], options: Options) -> None:
        self.name = name
        self.file = file
        self.line = 0  # errors name it, where it is not 0
        self.lines_of_piece: Sequence[int] = ()  # or these, for the rows that `Table.columns` gave last
        self.options = options
        self._encoding = options.encoding
        self.unit = "line"  # what `line` counts

    def lines(self, size: int | None = None) -> Generator[str]:
        """The text from its start, a line at a time, with line ends as they are. Keeps `line` up to date.

        With `size`, a longer line comes in pieces of that many characters.
        """
        limits, encoding = self.options.limits, self.encoding
        self.file.seek(0)
        reader, number = io.TextIOWrapper(self.file, encoding, newline=""), 1
        try:
            while text := reader.readline(size or limits.line_bytes + 1):
                self.line = number
                limits.check("line_bytes", len(text), "the line")
                yield text
                number += text[-1] in "\r\n"
        except UnicodeDecodeError as error:
            self.line = number + error.object.count(b"\n", 0, error.start)
            raise ValueError(
                f"the text is not {encoding} throughout; name its encoding with --encoding"
            ) from None
        finally:
            if not self.file.closed:
                reader.detach()  # or it would close the file

    def note(self, sentence: str) -> None:
        """Tell the user what was inferred."""
        add_once(self.options.report.inferred, sentence)

    def warn(self, sentence: str) -> None:
        """Tell the user of something that may be wrong."""
        add_once(self.options.report.warnings, f"{self.name}: {sentence}")

    def unpacked(self, value: Any) -> Any:
        """The arrays in what `np.save`, `pickle` or RLlib packed, without running code. Other values pass."""
        return _cells.unpacked(value, self.options.limits) if _cells.is_packed(value) else value

    def leave_out(self, what: str, reason: str, share: float = 0) -> None:
        """Say that a part is not imported. If it is most of the file, the import stops unless `--partial`."""
        if share > 0.5 and not self.options.partial:
            raise ValueError(
                f"{share:.0%} of it would be left out, for {reason}: {what[:300]}. Give --partial to "
                "import the rest, or --table to choose a group"
            )
        self.note(f"Left out, for {reason}: {what}.")

    @property
    def encoding(self) -> str:
        """That of the text, as the user named it or as its bytes show."""
        self._encoding = self._encoding or self._detected_encoding()
        return self._encoding

    def _detected_encoding(self) -> str:
        import chardet

        # Only a line that is not ASCII tells UTF-8 from what Excel saves, and the first may come late.
        self.file.seek(0)
        head = block = self.file.read(_SCAN_BYTES)
        while block and block.isascii():
            block = self.file.read(_SCAN_BYTES)
        sample = _UP_TO_OTHER_BYTE.findall(block + self.file.read(8))[0] if block else head
        sample += b"\n" * 4 * (len(sample) < _SCAN_BYTES)  # or a last letter could be half a character
        found = chardet.detect(sample, include_encodings=_ENCODINGS, no_match_encoding="utf-8")["encoding"]
        if (encoding := codecs.lookup(found or "utf-8").name) == "cp1252":
            self.warn("it is not UTF-8 and was read as Windows-1252; --encoding names another.")
        return "utf-8" if encoding == "ascii" else encoding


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
