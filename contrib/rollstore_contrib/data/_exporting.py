"""Export: the stored records, as one file that appears only when it is whole."""

import contextlib
import os
import posixpath
import secrets
from collections.abc import Callable, Iterator
from typing import IO, Any

from rollstore import Batch, ConfigError, RollstoreError
from rollstore.plugins import redact
from rollstore_contrib.data._files import COMPRESSIONS, format_by_suffix, is_jsonl_buffer, new_format
from rollstore_contrib.data._format import DataError
from rollstore_contrib.data._handles import opened, scanned
from rollstore_contrib.data._report import logger


def export_data(
    buffer: Any,
    destination: str | os.PathLike[str],
    *,
    format: str | None = None,
    overwrite: bool = False,
    progress: Callable[[int], None] | None = None,
) -> int:
    """Write the records of a buffer to a path or URL, oldest first, and return their number.

    `format` is "jsonl", "parquet", "rllib" or a plugin's; by default the suffix decides. The buffer does not
    change. `progress` is called with the number of records so far.
    """
    url, count = os.fspath(destination), 0
    name = format or format_by_suffix(url)
    if name is None:
        raise ConfigError(
            f"{redact(url)!r} does not tell the format: end it in .jsonl or .parquet, or give --format"
        )
    if is_jsonl_buffer(url):
        raise ConfigError(f"{redact(url)} is a buffer: add to it with import, or export to another name")
    writer = new_format(name)

    def counted(batches: Iterator[Batch]) -> Iterator[Batch]:
        nonlocal count
        for batch in batches:
            yield batch
            count += len(batch)
            if progress is not None:
                progress(count)

    if name == "rllib" and not url.lower().endswith(".parquet"):  # RLlib's `input_` is usually a folder
        url = f"{url.rstrip('/')}/episodes.parquet"
    with opened(buffer, create=False) as reader, _whole_file(url, overwrite) as file:
        writer.write(counted(scanned(reader)), file)
        subscriptions = reader.stats()["subscriptions"] if hasattr(reader, "stats") else {}
        if any(counts["set_aside"] for counts in subscriptions.values()):
            logger.warning("Records that are set aside were not exported; requeue brings them back.")
    return count


@contextlib.contextmanager
def _whole_file(url: str, overwrite: bool) -> Iterator[IO[bytes]]:
    import fsspec

    try:
        system, path = fsspec.core.url_to_fs(url)
        if system.isdir(path) or (system.exists(path) and not overwrite):
            remedy = "it is a folder" if system.isdir(path) else "give --overwrite to replace it"
            raise ConfigError(f"{redact(url)} exists: {remedy}")
        folder, name = posixpath.split(path)
        local = "file" in system.protocol
        if local:
            system.makedirs(folder, exist_ok=True)
        partial = posixpath.join(folder, f".{name[:100]}.{secrets.token_hex(4)}.partial")
        compression = COMPRESSIONS.get(posixpath.splitext(name)[1].lower())
        try:
            with system.open(partial, "wb") as file:
                with compression.open(file, "wb") if compression else contextlib.nullcontext(file) as inner:
                    yield inner
                if local:
                    file.flush()
                    os.fsync(file.fileno())
            system.mv(partial, path)
        except BaseException:
            with contextlib.suppress(OSError):
                system.rm_file(partial)
            raise
    except RollstoreError:
        raise
    except (OSError, ImportError, ValueError) as error:
        raise DataError(f"{redact(url)}: {redact(str(error))}. Nothing was exported.") from error
