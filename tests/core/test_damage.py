"""Damage to committed data is reported and never read as data; `verify` finds it and salvages the rest."""

import contextlib
import json
import sqlite3
import threading

import numpy as np
import pytest
import typer
from typer.testing import CliRunner

import rollstore
from rollstore import ConfigError, CorruptionError
from rollstore._cli import repair
from rollstore._engine.compaction import Compaction
from rollstore._format import entries
from rollstore._format.headers import decode_header
from tests.faults import flips, sites
from tests.faults.flips import CAPACITY, KEPT, PER_WRITE, contents, expected, flipped, read, write
from tests.support import manual
from tests.support.servers import MissingProgram


def command(*arguments):
    app = typer.Typer()
    app.command()(repair.verify)
    app.command()(repair.compact)
    return CliRunner().invoke(app, [str(argument) for argument in arguments], catch_exceptions=False)


def verified(path, *arguments):
    result = command("verify", path, "--json", *arguments)
    report = json.loads(result.stdout)
    assert result.exit_code == (0 if report["intact"] else 1)
    return report


@pytest.fixture
def stored(tmp_path):
    flips.store(tmp_path / "stored.db")
    return tmp_path / "stored.db"


def sql(path, statement, *values):
    with contextlib.closing(sqlite3.connect(path, isolation_level=None)) as connection:
        return connection.execute(statement, values).fetchall()


def log_entries(path, kind):
    rows = sql(path, "SELECT position, header FROM rollstore_log ORDER BY position")
    headers = {position: decode_header(data, position) for position, data in rows}
    return [(position, header) for position, header in headers.items() if isinstance(header.entry, kind)]


def key_of(header):
    return entries.chunk_key(header.handle, header.sequence, 0)


def damage_entry(path, position):
    [(data,)] = sql(path, "SELECT header FROM rollstore_log WHERE position = ?", position)
    sql(path, "UPDATE rollstore_log SET header = ? WHERE position = ?", flipped(data, 99), position)


def remove_entry(path, position):
    sql(path, "DELETE FROM rollstore_log WHERE position = ?", position)


def damage_chunk(path, key):
    [(data,)] = sql(path, "SELECT data FROM rollstore_chunks WHERE chunk = ?", key)
    sql(path, "UPDATE rollstore_chunks SET data = ? WHERE chunk = ?", flipped(data, 8 * len(data) - 1), key)


def cut_chunk(path, key):
    sql(path, "UPDATE rollstore_chunks SET data = substr(data, 1, 40) WHERE chunk = ?", key)


def remove_chunk(path, key):
    sql(path, "DELETE FROM rollstore_chunks WHERE chunk = ?", key)


def misplace_chunk(path, key):
    other = "SELECT data FROM rollstore_chunks WHERE chunk != ?1 ORDER BY length(data) LIMIT 1"
    sql(path, f"UPDATE rollstore_chunks SET data = ({other}) WHERE chunk = ?1", key)


def test_the_manual_s_command_salvages_the_other_records(stored, tmp_path):
    damage_chunk(stored, key_of(log_entries(stored, entries.Write)[-1][1]))
    here = {"replay.db": stored, "rescued.db": "rescued.db || echo status $?"}
    printed = manual.shell("guarantees.md", "console", "--salvage", folder=tmp_path, replace=here)
    assert f"Salvaged {len(KEPT) - PER_WRITE} records" in printed and printed.endswith("status 1\n")
    assert read(tmp_path / "rescued.db") == expected(KEPT[:-PER_WRITE])


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize(("file_name", "cases"), list(zip(flips.FILES, [100, 100, 10], strict=True)))
def test_damage_to_a_file_is_reported_or_harmless(file_name, cases, version):
    outcomes = flips.sweep(file_name, cases, version=version)
    assert {case: outcome for case, outcome in outcomes.items() if outcome not in flips.ACCEPTABLE} == {}
    assert "CorruptionError" in outcomes.values()


@pytest.mark.parametrize(
    "harm",
    [
        "UPDATE rollstore_log SET buffer = buffer + 1 WHERE position > 16",
        "DELETE FROM rollstore_log",
        "UPDATE rollstore_log SET header = 7 WHERE position = 16",
        "UPDATE rollstore_chunks SET data = 7",
        "ALTER TABLE rollstore_log RENAME header TO heaper",
    ],
)
def test_flips_that_sqlite_does_not_notice_are_reported(stored, harm):
    """Each is what one flipped bit did in a longer sweep."""
    sql(stored, harm)
    with pytest.raises(CorruptionError):
        read(stored)
    assert not verified(stored)["intact"]


def test_verify_reports_a_file_that_does_not_open(stored):
    stored.write_bytes(stored.read_bytes()[:10_000])
    [problem] = verified(stored)["problems"]
    assert "stored.db is damaged" in problem


def test_a_flipped_bit_or_a_cut_in_a_snapshot_is_reported(stored, tmp_path):
    snapshot = tmp_path / "snapshot"
    with rollstore.open(stored) as buffer:
        buffer.snapshot(snapshot)
    original, title = snapshot.read_bytes(), len(b"Rollstore snapshot\n")
    with rollstore.restore(snapshot) as buffer:
        assert contents(buffer) == expected(KEPT)
    for place in sorted(
        {*range(0, len(original), 23), *range(50), *range(len(original) - 20, len(original))}
    ):
        for data in (flipped(original, 8 * place + place % 8), original[:place]):
            snapshot.write_bytes(data)
            with pytest.raises(ConfigError if place < title else CorruptionError, match=str(snapshot)):
                rollstore.restore(snapshot)


def test_verify_passes_an_intact_buffer_and_changes_nothing(stored):
    before = stored.read_bytes()
    report = verified(stored)
    assert (report["intact"], report["problems"], report["records"]) == (True, [], len(KEPT))
    assert command("verify", stored).stdout.startswith(f"'default' is intact: {len(KEPT)} records")
    assert stored.read_bytes() == before


def test_verify_and_compact_create_nothing(stored, tmp_path):
    for name in ("verify", "compact"):
        with pytest.raises(ConfigError, match="no file"):
            command(name, tmp_path / "absent.db")
        with pytest.raises(ConfigError, match="the buffers there are 'default'"):
            command(name, stored, "--name", "other")
    assert not (tmp_path / "absent.db").exists()


@pytest.mark.parametrize("harm", [damage_chunk, cut_chunk, remove_chunk, misplace_chunk])
def test_a_bad_chunk_is_named_and_costs_only_its_records(stored, tmp_path, harm):
    key = key_of(log_entries(stored, entries.Write)[-2][1])
    harm(stored, key)
    with pytest.raises(CorruptionError, match=key):
        read(stored)
    before = stored.read_bytes()
    report = verified(stored, "--salvage", tmp_path / "new.db")
    [problem] = report["problems"]
    assert key in problem and "3 records, 30 to 32" in problem
    assert (report["damaged_records"], report["unknown_after"]) == (3, None)
    survivors = [serial for serial in KEPT if not 30 <= serial <= 32]
    with rollstore.open(tmp_path / "new.db") as buffer:
        assert contents(buffer) == expected(survivors)
        assert buffer.take(len(survivors)).ids.tolist() == survivors
        assert buffer.stats()["settings"]["capacity"] == CAPACITY
    assert stored.read_bytes() == before


@pytest.mark.parametrize("harm", [damage_entry, remove_entry])
def test_damage_to_any_log_entry_loses_no_record(stored, tmp_path, harm):
    original, writes = stored.read_bytes(), dict(log_entries(stored, entries.Write))
    for position, _ in log_entries(stored, object)[1:-1]:
        stored.write_bytes(original)
        harm(stored, position)
        with contextlib.suppress(CorruptionError):
            assert read(stored) == expected(KEPT)
        report = verified(stored, "--salvage", new := tmp_path / f"{position}.db")
        assert not report["intact"]
        assert any(f"entry {p}" in report["problems"][0] for p in (position, position - 1))
        salvaged = read(new)
        assert [row[:2] for row in salvaged] == [row[:2] for row in expected(KEPT)]
        bare = [row for row in salvaged if row not in expected(KEPT)]
        assert len(bare) == report["salvage"]["without_metadata"]
        assert len(bare) == (PER_WRITE if position in writes and report["unknown_after"] else 0)
        assert verified(new)["intact"]


def test_salvage_does_not_guess_which_records_an_acknowledgement_meant(tmp_path):
    path = tmp_path / "stored.db"
    with rollstore.open(path, keep_consumed=True) as buffer:
        write(buffer, 0)
        buffer.lease(1)
        buffer.take(1)  # without the claim before it, this would acknowledge record 0
    position = log_entries(path, entries.Claim)[0][0]
    damage_entry(path, position)
    output = command("verify", path, "--salvage", tmp_path / "new.db").stdout
    assert f"log entry {position} is damaged" in output
    assert f"after log entry {position - 1}, only the writes are known" in output
    with rollstore.open(tmp_path / "new.db") as buffer:
        assert buffer.take(3, timeout=0)["serial"].tolist() == [0, 1, 2]


@pytest.mark.parametrize("harm", [damage_chunk, remove_chunk])
def test_records_outlive_their_checkpoint(stored, tmp_path, harm):
    [(_, checkpoint)] = log_entries(stored, entries.Checkpoint)
    harm(stored, key_of(checkpoint))
    with pytest.raises(CorruptionError):
        read(stored)
    report = verified(stored, "--salvage", tmp_path / "new.db")
    assert "checkpoint" in report["problems"][0]
    assert (report["records"], report["unknown_after"]) == (None, 0)
    salvaged = read(tmp_path / "new.db")
    assert [row[:2] for row in salvaged] == [row[:2] for row in expected(KEPT)]
    assert salvaged[-4 * PER_WRITE :] == expected(KEPT)[-4 * PER_WRITE :]


@pytest.mark.parametrize("name", ["jsonl", "duckdb", "redis", "postgresql", "mysql"])
def test_salvage_gets_past_a_damaged_log_on_every_backend(name, tmp_path):
    with contextlib.ExitStack() as stack:
        try:
            settings = stack.enter_context(sites.site(name, behind_proxy=False)).settings
        except MissingProgram as error:
            pytest.skip(str(error))
        with rollstore.open(settings) as buffer:
            write(buffer, 0)
            backend = buffer._handle.engine.replica.backend
            record = {"serial": 3, "obs": np.full(5, 3, np.float32)}
            chunks = {entries.chunk_key(1, 1, 0): rollstore.Chunk.from_records([record])}
            position = backend.append(b"the damaged header of a write", chunks)
            with pytest.raises(CorruptionError, match=f"log entry {position}"):
                write(buffer, 2)
            with contextlib.suppress(CorruptionError):
                buffer.close()
        report = verified(settings["path"], "--salvage", tmp_path / "new.db")
    assert report["problems"] == [f"log entry {position} is damaged: its checksum does not match"]
    assert read(tmp_path / "new.db") == [
        *expected(range(3)),
        (3, [3] * 5, 2.5, -1, None),
        *expected(range(6, 9)),
    ]


def test_salvage_keeps_what_each_subscription_has_acknowledged(tmp_path):
    path = tmp_path / "stored.db"
    with rollstore.open(path, name="two", subscriptions=["a", "b"]) as buffer:
        write(buffer, 0)
        buffer.take(2, subscription="a")
    assert verified(path, "--name", "two", "--salvage", tmp_path / "new.db")["salvage"]["records"] == 3
    with rollstore.open(tmp_path / "new.db", name="two", create=False) as buffer:
        left = [buffer.take(3, subscription=name, partial=True, timeout=0).ids.tolist() for name in "ab"]
    assert left == [[2], [0, 1, 2]]


def test_salvage_refuses_a_buffer_that_exists(stored):
    with pytest.raises(ConfigError, match="already exists"):
        command("verify", stored, "--salvage", stored)
    assert read(stored) == expected(KEPT)


def test_verify_sees_no_damage_in_a_buffer_that_is_in_use(stored, monkeypatch):
    monkeypatch.setattr(Compaction, "least_entries", 16)
    stop = threading.Event()

    def churn():
        with rollstore.open(stored) as buffer:
            while not stop.is_set():
                write(buffer, 0)
                buffer.take(PER_WRITE)

    thread = threading.Thread(target=churn)
    thread.start()
    try:
        assert [verified(stored)["problems"] for _ in range(30)] == [[]] * 30
    finally:
        stop.set()
        thread.join()


@pytest.mark.parametrize("taken", [30, 95])
def test_compact_shrinks_the_file_while_another_handle_has_it_open(tmp_path, taken):
    def size():
        return sum(file.stat().st_size for file in tmp_path.iterdir())

    with rollstore.open(tmp_path / "stored.db") as buffer:
        for serial in range(100):
            buffer.write({"serial": serial, "obs": np.zeros(100_000, np.uint8)})
        buffer.take(taken)
        assert size() > 100 * 100_000
        result = command("compact", tmp_path / "stored.db", "--json")
        assert json.loads(result.stdout) == {"name": "default", "records": 100 - taken}
        assert size() < (100 - taken + 3) * 100_000
        assert buffer.take(100 - taken)["serial"].tolist() == list(range(taken, 100))


def test_salvage_keeps_the_name_and_refuses_memory(open_sqlite, tmp_path):
    open_sqlite(name="roll").write({"n": 0})
    (config := tmp_path / "c.yaml").write_text(f"path: {tmp_path}/buffer.db\nname: roll")
    assert verified(config, "--salvage", tmp_path / "new.db")["salvage"]["name"] == "roll"
    with pytest.raises(rollstore.ConfigError, match="would end"):
        command("verify", config, "--salvage", "queue://")
