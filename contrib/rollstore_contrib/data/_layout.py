"""What the reader of a library's layout implements, and what it yields."""

import dataclasses
from collections.abc import Hashable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rollstore import Batch
from rollstore_contrib.data._format import Format

if TYPE_CHECKING:
    from rollstore_contrib.data._arrays import Arrays
    from rollstore_contrib.data._folder import Folder
    from rollstore_contrib.data._table import Table


@dataclasses.dataclass
class Steps:
    """Consecutive steps as columns of one length: arrays, lists, or mappings of them.

    `fields` names the column of a field as `--map` does, and the user's mapping overrides it. Columns with
    usual names need no entry. Steps with the same `episode` are one episode, whose end flags count only on
    its last step.
    """

    columns: Mapping[str, Any]
    fields: Mapping[str, str] | None = None
    episode: Hashable = None


class Layout(Format):
    """How one library arranges its data. Subclass it, and register it through `rollstore_formats`.

    Each `read_` method looks for the library's marks. It returns None if they are missing, and otherwise an
    iterable of `Steps` or records.
    """

    marks_of_folder: tuple[str, ...] = ()
    """Files that every exported folder has. `--overwrite` replaces a folder only if it has them."""

    def read_folder(self, folder: "Folder") -> Iterable[Any] | None:
        """Asked of the folder or zip file that is imported, and of each folder within it."""
        return None

    def read_arrays(self, arrays: "Arrays") -> Iterable[Any] | None:
        """Asked of an HDF5 or NPZ file, and of a mapping of columns."""
        return None

    def read_table(self, table: "Table") -> Iterable[Any] | None:
        """Asked of any source that has not been claimed as a folder or as arrays."""
        return None

    def write_folder(self, batches: Iterator[Batch], folder: Path) -> None:
        """Export into an empty local folder, which has the destination's name. For one file, use `write`."""
        raise NotImplementedError
