"""From a path, folder, glob or URL to open, decompressed files and their formats."""

import bz2
import contextlib
import gzip
import io
import lzma
import posixpath
import re
import shutil
import sys
import tempfile
import zipfile
from collections.abc import Generator, Iterator
from typing import IO, Any

from rollstore import ConfigError, RollstoreError
from rollstore.plugins import file_format, file_formats, redact
from rollstore_contrib.data._folder import Folder, Opener
from rollstore_contrib.data._format import DataError, Format, Options, Source
from rollstore_contrib.data._gathering import blamed, claimed
from rollstore_contrib.data._layout import Layout
from rollstore_contrib.data._limits import Limits
from rollstore_contrib.data._names import natural_order

COMPRESSIONS: dict[str, Any] = {".gz": gzip, ".bz2": bz2, ".xz": lzma}
_COMPRESSED = {rb"\x1f\x8b": ".gz", rb"BZh\d1AY&SY": ".bz2", rb"\xfd7zXZ": ".xz"}
_SIGNATURES = {b"PAR1": "parquet", b"\x89HDF": "hdf5", b"SQLite format 3": "sqlite", b"ARROW1": "arrow"}
_UNREADABLE = {
    rb"\x80[\x02-\x05]": "a pickle, which could run code. Load it yourself, if you trust it, for import_data",
    rb"\xd0\xcf\x11\xe0": "an Excel workbook: save it as CSV",
    rb"\x28\xb5\x2f\xfd": "compressed with Zstandard: decompress it first",
    rb"\x93NUMPY": "one array without names: save the columns together with np.savez",
    rb"version https://git-lfs": "a Git LFS pointer: fetch the data with git lfs pull",
}
_NOT_DATA = re.compile(r"(^|/)([._][^/]*/.*|[._][^/]*|(\w*metadata|dataset_info|dataset_infos|state)\.json)$")
_ARCHIVE_DEPTH = 3

Read = tuple[Source, Iterator[Any]]
"""A source, and what its reader yields."""


def is_file_system(scheme: str) -> bool:
    import fsspec

    return scheme.partition("::")[0] in fsspec.available_protocols()


def is_jsonl_buffer(url: str) -> bool:
    """The file of the JSONL backend is a history: only the folder beside it knows what the buffer holds."""
    import fsspec

    with contextlib.suppress(Exception):  # reading the file itself will report it
        if url.lower().endswith((".jsonl", ".json")) and "*" not in url and not url.startswith("http"):
            system, path = fsspec.core.url_to_fs(url)
            parent, slash, name = path.rpartition("/")
            return any(system.exists(f"{parent}{slash}{dot}{name}.rollstore") for dot in ("", "."))
    return False


def new_format(name: str, **settings: Any) -> Format:
    return file_format(name)(**settings)  # type: ignore[no-any-return]


def known_layouts(chosen: str | None) -> dict[str, Layout]:
    """All installed layouts, or only the one that `--format` names."""
    found = {}
    for name in file_formats():
        with contextlib.suppress(ConfigError):  # a broken plugin must not take the others with it
            if isinstance(kind := file_format(name), type) and issubclass(kind, Layout):
                found[name] = kind()
    return {chosen: found[chosen]} if chosen in found else found


def format_by_suffix(path: str) -> str | None:
    stem, suffix = posixpath.splitext(path.lower().partition("?")[0] if "://" in path else path.lower())
    path = stem if suffix in COMPRESSIONS else stem + suffix
    # The format that has the suffix as its name comes first, which spares loading the others.
    for name in sorted(file_formats(), key=lambda name: not path.endswith(f".{name}")):
        with contextlib.suppress(ConfigError):  # a broken plugin must not take the other formats with it
            if path.endswith(tuple(file_format(name).suffixes)):
                return name
    return None


def sources(url: str, options: Options) -> Generator[Read]:
    import fsspec

    name = redact(url)
    try:
        if url == "-":
            with local_copy(sys.stdin.buffer) as file:
                yield from _unpacked("the standard input", file, options, 0)
            return
        system, path = fsspec.core.url_to_fs(url)
        if not system.isfile(path) and system.isdir(path):
            root = path.rstrip("/")
            paths = [each[len(root) + 1 :] for each in system.find(path)]
            yield from _folder(
                name.rstrip("/"), paths, lambda p: system.open(f"{root}/{p}", "rb"), options, 0
            )
            return
        paths = (
            [path]
            if system.isfile(path)
            else sorted(filter(system.isfile, system.glob(path)), key=natural_order)
        )
        if not paths:
            raise DataError(f"{name}: no such file")
        for each in paths:
            name = redact(url if each == path else system.unstrip_protocol(each).removeprefix("file://"))
            with system.open(each, "rb") as file:
                yield from _unpacked(name, file, options, 0)
    except RollstoreError:
        raise
    except Exception as error:  # each file system and decompressor has errors of its own
        raise DataError(f"{name}: {redact(str(error)) or repr(error)}. Nothing was imported.") from error


def _folder(name: str, paths: list[str], opener: Opener, options: Options, depth: int) -> Iterator[Read]:
    """First the folders that layouts claim, at any depth, and then the other files one by one."""
    unclaimed: list[str] = []

    def seekable(path: str) -> contextlib.AbstractContextManager[IO[bytes]]:
        return _copied(opener, path) if depth else opener(path)

    def claims(prefix: str, paths: list[str]) -> Iterator[Read]:
        source = Source(f"{name}/{prefix}".rstrip("/"), io.BytesIO(), options)
        with blamed(source):
            blocks = claimed(
                "read_folder", Folder(paths, source, lambda p: seekable(prefix + p), _file_items)
            )
        if blocks is not None:
            yield source, blocks
            return
        inner: dict[str, list[str]] = {}
        for path in paths:
            folder, separator, rest = path.partition("/")
            if separator and not folder.startswith((".", "_")):
                inner.setdefault(folder, []).append(rest)
            else:
                unclaimed.append(prefix + path)
        for folder, within in inner.items():
            yield from claims(f"{prefix}{folder}/", within)

    yield from claims("", sorted(paths, key=natural_order))
    members = _data_files(unclaimed, options, alone=len(unclaimed) == len(paths))
    if not members and len(unclaimed) == len(paths):
        raise DataError(f"{name}: it holds no data files")
    for member in members:
        with blamed(Source(f"{name}/{member}", io.BytesIO(), options)), opener(member) as file:
            yield from _unpacked(f"{name}/{member}", file, options, depth)


@contextlib.contextmanager
def _copied(opener: Opener, path: str) -> Iterator[IO[bytes]]:
    with opener(path) as file, local_copy(file) as copy:
        yield copy


def _file_items(source: Source) -> Iterator[Any]:
    head = source.file.read(64)
    source.file.seek(0)
    return _items(_detected(source.name, head), source)


def _items(format: str, source: Source) -> Iterator[Any]:
    yield from new_format(format).read(source)  # as a generator, so that even an early error gets its place


def _data_files(paths: list[str], options: Options, alone: bool) -> list[str]:
    """Folders also hold notes, markers and checksums. `alone` says that no layout has found data there."""
    shown = sorted((path for path in paths if not _NOT_DATA.search(path)), key=natural_order)
    chosen = [path for path in shown if path.lower().endswith(".zip") or format_by_suffix(path)]
    if alone and not chosen and (options.format or len(shown) == 1):
        return shown
    if skipped := sorted(map(posixpath.basename, set(shown) - set(chosen))):
        options.report.warnings.append(
            f"Skipped {len(skipped):,} files that are in no known format, such as {skipped[0]}."
        )
    return chosen


def _unpacked(name: str, file: IO[bytes], options: Options, depth: int) -> Iterator[Read]:
    if depth > _ARCHIVE_DEPTH:
        raise ValueError("it is an archive within too many archives")
    with contextlib.ExitStack() as stack:
        if not file.seekable() or getattr(file, "size", 0) is None:
            file = stack.enter_context(local_copy(file))
        head = file.read(64)
        file.seek(0)
        suffix = next((suffix for start, suffix in _COMPRESSED.items() if re.match(start, head)), None)
        if suffix is not None:
            inner = stack.enter_context(COMPRESSIONS[suffix].open(file))
            yield from _unpacked(name, _bounded(inner, options.limits), options, depth + 1)
        elif head.startswith(b"PK\x03\x04") and not _claims_zip(name):
            archive = stack.enter_context(zipfile.ZipFile(file))
            yield from _members(name, archive, file, options, depth)
        else:
            named = options.format is not None and not _is_only_a_layout(options.format, options)
            format = str(options.format) if named else _detected(name, head)
            if options.query is not None and format != "sqlite":
                raise ConfigError(f"--query needs a database, but {name} is {format}")
            if depth and format not in ("jsonl", "csv"):  # seeking backwards would decompress it again
                file = stack.enter_context(local_copy(file))
            source = Source(name, file, options)
            yield source, _items(format, source)


def _is_only_a_layout(format: str, options: Options) -> bool:
    """Such a format says nothing about the kind of file."""
    return format in options.layouts and type(options.layouts[format]).read is Format.read


def _claims_zip(name: str) -> bool:
    """Whether the zip file is a format of its own, as NPZ is, and not a wrapping."""
    return not name.lower().endswith(".zip") and format_by_suffix(name) not in (None, "jsonl", "csv")


def _members(
    name: str, archive: zipfile.ZipFile, file: IO[bytes], options: Options, depth: int
) -> Iterator[Read]:
    options.limits.check("archive_bytes", sum(each.file_size for each in archive.infolist()), "the archive")
    names = [each.filename for each in archive.infolist() if not each.is_dir()]
    if "[Content_Types].xml" in names:
        raise ValueError("it is an Excel workbook: save it as CSV")
    if any(each.endswith("/data.pkl") for each in names):
        raise ValueError("torch.save wrote it, and it could run code. Load it yourself for import_data")
    if all(each.endswith(".npy") for each in names):
        source = Source(name, file, options)
        yield source, _items("npz", source)
    else:
        yield from _folder(name, names, archive.open, options, depth + 1)


def _detected(name: str, head: bytes) -> str:
    """What a binary file starts with counts for more than its name."""
    named = format_by_suffix(name)
    if named not in (None, "jsonl", "csv", "npz", *_SIGNATURES.values()):
        return str(named)  # a plugin's, which may build on any of these
    for start, format in _SIGNATURES.items():
        if head.startswith(start):
            return format
    for pattern, what in _UNREADABLE.items():
        if re.match(pattern, head):
            raise ValueError(f"it is {what}")
    return named or ("jsonl" if head.lstrip(b"\xef\xbb\xbf\xff\xfe\0 \t\r\n")[:1] in b"[{" else "csv")


@contextlib.contextmanager
def local_copy(file: IO[bytes]) -> Iterator[IO[bytes]]:
    with tempfile.NamedTemporaryFile() as copy:
        shutil.copyfileobj(file, copy)
        copy.seek(0)
        yield copy


def _bounded(file: IO[bytes], limits: Limits) -> IO[bytes]:
    class Bounded(io.RawIOBase):
        def readinto(self, into: Any) -> int:
            count: int = file.readinto(into)  # type: ignore[attr-defined]
            limits.check("archive_bytes", file.tell(), "the decompressed file")
            return count

        def seek(self, offset: int, whence: int = 0) -> int:
            return file.seek(offset, whence)

        def readable(self) -> bool:
            return True

        def seekable(self) -> bool:
            return True

    return io.BufferedReader(Bounded(), 1 << 16)
