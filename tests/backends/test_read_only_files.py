"""A finished data set, in a folder or a file that the reader may not write."""

import contextlib
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

import rollstore

NOBODY = 65534
RECORDS = [{"n": number} for number in range(3)]


@pytest.fixture
def folder():
    with tempfile.TemporaryDirectory() as path:  # only their owner may enter pytest's folders
        yield Path(path)


@contextlib.contextmanager
def as_a_reader(folder, folder_mode=0o555, file_mode=0o444):
    for file in folder.iterdir():
        file.chmod(file_mode)
    folder.chmod(folder_mode)
    is_root = os.geteuid() == 0  # whom no mode stops
    if is_root:
        os.seteuid(NOBODY)
    try:
        yield
    finally:
        if is_root:
            os.seteuid(0)
        folder.chmod(0o755)
        for file in folder.iterdir():
            file.chmod(0o644)


def read(buffer):
    return [record for batch in buffer.scan(10) for record in batch.records()]


def write_elsewhere(file, records, ending):
    program = f"import os, rollstore\nb = rollstore.open({str(file)!r})\nb.write({records})\n{ending}"
    subprocess.run([sys.executable, "-c", program], check=True)


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


@pytest.fixture(autouse=True)
def _import_while_every_folder_is_readable(tmp_path):
    for name in ("a.db", "a.duckdb"):
        with rollstore.open(str(tmp_path / name)) as buffer:
            buffer.write(RECORDS)
            read(buffer), buffer.sample(1)


@pytest.mark.parametrize("name", ["expert.db", "expert.duckdb"])
@pytest.mark.parametrize("modes", [(0o555, 0o444), (0o555, 0o666), (0o777, 0o444)])
@pytest.mark.parametrize("create", [False, True])
def test_it_is_read_and_left_as_it_was(name, modes, create, folder):
    with rollstore.open(str(folder / name)) as buffer:
        buffer.write(RECORDS)
    before = contents(folder)
    with as_a_reader(folder, *modes), rollstore.open(str(folder / name), create=create) as buffer:
        assert read(buffer) == RECORDS
        assert buffer.sample(3, strategy="fifo").records() == RECORDS
    assert contents(folder) == before


@pytest.mark.parametrize("copied", [("", "-wal"), ("", "-wal", "-shm")])
def test_what_a_killed_writer_left_in_the_write_ahead_log_is_read_too(copied, folder, tmp_path):
    write_elsewhere(tmp_path / "expert.db", RECORDS, "os._exit(0)")
    for suffix in copied:
        shutil.copy(tmp_path / f"expert.db{suffix}", folder)
    before = contents(folder)
    with as_a_reader(folder), rollstore.open(str(folder / "expert.db")) as buffer:
        assert read(buffer) == RECORDS
    assert contents(folder) == before


@pytest.mark.parametrize("ending", ["b.close()", "os._exit(0)"])
def test_a_reader_follows_the_writes_of_the_files_owner(ending, folder):
    file = folder / "expert.db"
    with rollstore.open(str(file)) as buffer:
        buffer.write(RECORDS)
    with as_a_reader(folder):
        reader = rollstore.open(str(file))
        assert read(reader) == RECORDS
    write_elsewhere(file, [{"n": 3}], ending)
    with as_a_reader(folder), reader:
        assert read(reader) == [*RECORDS, {"n": 3}]


def test_a_write_says_that_the_file_is_read_only_and_the_handle_reads_on(folder):
    with rollstore.open(str(folder / "expert.db")) as buffer:
        buffer.write(RECORDS)
    with as_a_reader(folder):
        reader = rollstore.open(str(folder / "expert.db"))
        with pytest.raises(rollstore.ConfigError, match="read-only"):
            reader.write({"n": 3})
        assert read(reader) == RECORDS
        with contextlib.suppress(rollstore.ConfigError):
            reader.close()
