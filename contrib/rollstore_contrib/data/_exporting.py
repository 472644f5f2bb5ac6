"""Export: the stored records, as a file or folder that appears only when it is whole."""

import contextlib
import os
import posixpath
import secrets
import tempfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import IO, Any

from rollstore import Batch, ConfigError, RollstoreError
from rollstore.plugins import redact
from rollstore_contrib.data._files import COMPRESSIONS, format_by_suffix, is_jsonl_buffer, new_format
from rollstore_contrib.data._format import DataError
from rollstore_contrib.data._handles import opened, scanned
from rollstore_contrib.data._layout import Layout
from rollstore_contrib.data._report import logger


def export_data(
    buffer: Any,
    destination: str | os.PathLike[str],
    *,
    format: str | None = None,
    overwrite: bool = False,
    progress: Callable[[int], None] | None = None,
    settings: Mapping[str, Any] | None = None,
) -> int:
    """Write the records of a buffer to a path or URL, oldest first, and return their number.

    `format` is "jsonl", "parquet", "minari", "lerobot", "robomimic", "rllib" or a plugin's; by default the
    suffix decides. `settings` are the format's own, such as LeRobot's `fps`. The buffer does not change.
    `progress` is called with the number of records so far.
    """
    url, count = os.fspath(destination), 0
    name = format or format_by_suffix(url)
    if name is None:
        raise ConfigError(
            f"{redact(url)!r} does not tell the format: end it in .jsonl or .parquet, or give --format"
        )
    if is_jsonl_buffer(url):
        raise ConfigError(f"{redact(url)} is a buffer: add to it with import, or export to another name")
    try:
        writer = new_format(name, **(settings or {}))
    except (TypeError, ValueError) as error:
        raise ConfigError(f"the settings of {name} are wrong: {error}") from None

    def counted(batches: Iterator[Batch]) -> Iterator[Batch]:
        nonlocal count
        for batch in batches:
            yield batch
            count += len(batch)
            if progress is not None:
                progress(count)

    if name == "rllib" and not url.lower().endswith(".parquet"):  # RLlib's `input_` is usually a folder
        url = f"{url.rstrip('/')}/episodes.parquet"
    with opened(buffer, create=False) as reader, _explained(url):
        if isinstance(writer, Layout) and type(writer).write_folder is not Layout.write_folder:
            with _whole_folder(url, overwrite, writer) as folder:
                writer.write_folder(counted(scanned(reader)), folder)
        else:
            with _whole_file(url, overwrite) as file:
                writer.write(counted(scanned(reader)), file)
        subscriptions = reader.stats()["subscriptions"] if hasattr(reader, "stats") else {}
        if any(counts["set_aside"] for counts in subscriptions.values()):
            logger.warning("Records that are set aside were not exported; requeue brings them back.")
    return count


@contextlib.contextmanager
def _explained(url: str) -> Iterator[None]:
    try:
        yield
    except RollstoreError:
        raise
    except (OSError, ImportError, ValueError) as error:
        raise DataError(f"{redact(url)}: {redact(str(error))}. Nothing was exported.") from error


def _hidden_beside(path: str, suffix: str) -> str:
    folder, name = posixpath.split(path)
    return posixpath.join(folder, f".{name[:100]}.{secrets.token_hex(4)}.{suffix}")


@contextlib.contextmanager
def _whole_file(url: str, overwrite: bool) -> Iterator[IO[bytes]]:
    import fsspec

    system, path = fsspec.core.url_to_fs(url)
    if system.isdir(path) or (system.exists(path) and not overwrite):
        remedy = "it is a folder" if system.isdir(path) else "give --overwrite to replace it"
        raise ConfigError(f"{redact(url)} exists: {remedy}")
    local = "file" in system.protocol
    if local:
        system.makedirs(posixpath.dirname(path), exist_ok=True)
    partial = _hidden_beside(path, "partial")
    compression = COMPRESSIONS.get(posixpath.splitext(path)[1].lower())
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


@contextlib.contextmanager
def _whole_folder(url: str, overwrite: bool, layout: Layout) -> Iterator[Path]:
    import fsspec

    system, path = fsspec.core.url_to_fs(url)
    path, local = path.rstrip("/"), "file" in system.protocol
    if old := system.find(path):
        if not overwrite:
            raise ConfigError(f"{redact(url)} exists: give --overwrite to replace it")
        # A slip in the name must not delete a folder of other things.
        if not layout.marks_of_folder or not all(
            system.isfile(f"{path}/{m}") for m in layout.marks_of_folder
        ):
            raise ConfigError(f"{redact(url)} is no data set of this format, so it is not replaced")
    if local:
        system.makedirs(posixpath.dirname(path), exist_ok=True)
    with tempfile.TemporaryDirectory(".partial", ".", posixpath.dirname(path) if local else None) as scratch:
        (folder := Path(scratch, "new", posixpath.basename(path))).mkdir(parents=True)
        yield folder
        files = {file: f"{path}/{file.relative_to(folder)}" for file in folder.rglob("*") if file.is_file()}
        if local:
            for file in files:
                with open(file, "rb") as written:
                    os.fsync(written.fileno())
            if old:
                os.rename(path, Path(scratch, "old"))
            os.rename(folder, path)
            return
        # An object store cannot rename, so the files that mark a data set go first and come last.
        marks = {f"{path}/{mark}" for mark in layout.marks_of_folder}
        for each in sorted(old, key=lambda each: each not in marks):
            system.rm_file(each)
        for file in sorted(files, key=lambda file: files[file] in marks):
            system.put_file(str(file), files[file])
