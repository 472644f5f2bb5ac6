import json
import os
import sqlite3
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest

import rollstore
from rollstore._engine import snapshots
from rollstore_backends.sqlite import SQLiteBackend
from rollstore_contrib.data import import_data
from tests.support.helpers import with_a_flipped_bit
from tests.support.managing import SETTINGS, assert_is_whole, fill, manage
from tests.support.terminal import fails, on_terminal, result_of, succeeds, typed


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("ROLLSTORE_URL", raising=False)


@pytest.fixture
def queue(open_sqlite):
    buffer = open_sqlite(label="learner", **SETTINGS)
    buffer.filled = fill(buffer)
    return buffer


def test_every_storage_can_be_managed(shared_storage, tmp_path):
    name = shared_storage.pop("name", "rollouts")
    Path("storage.yaml").write_text(json.dumps(shared_storage))
    manage(lambda n, **more: rollstore.open(shared_storage, name=n, **more), "storage.yaml", name, tmp_path)


@pytest.mark.parametrize(
    ("storage", "listen"),
    [("queue://", None), ("served.duckdb", "rollstore://:sixteen-letters-key@127.0.0.1:0")],
)
def test_a_server_can_be_managed(storage, listen, tmp_path):
    with rollstore.serve(storage, listen=listen) as server:
        assert result_of(f"rollstore list {server.url}") == []
        manage(lambda n, **more: rollstore.open(server.url, name=n, **more), server.url, "rollouts", tmp_path)
    assert "cannot be reached" in fails(f"rollstore list {server.url}")


@pytest.mark.parametrize(
    "command",
    [
        "list missing.db",
        "destroy missing.db --yes",
        "configure missing.db capacity=1",
        "set-aside list missing.db",
        "release missing.db --mark m",
        "snapshot missing.db saved",
        "copy missing.db copy.db",
        "restore missing copy.db",
    ],
)
def test_a_missing_source_creates_nothing(command):
    assert "missing" in fails(f"rollstore {command}")
    assert os.listdir() == []


def test_list_shows_each_buffer_and_goes_on_past_a_damaged_one(open_sqlite):
    for name, count in [("a\x1b[2J", 2), ("bad", 1), ("c", 3)]:
        with open_sqlite(name=name) as buffer:
            buffer.write([{"x": 1}] * count)
    damage("bad")
    code, out, err = typed("rollstore list buffer.db")
    assert [line.split()[:2] for line in out.splitlines()[1:]] == [
        ["a\\x1b[2J", "2"],
        ["bad", "?"],
        ["c", "3"],
    ]
    assert (code, "'bad'" in err) == (1, True)
    assert "cannot be opened" in fails("rollstore destroy buffer.db --name bad")
    succeeds("rollstore destroy buffer.db --name bad --yes")
    assert [each["size"] for each in result_of("rollstore list buffer.db")] == [2, 3]


def test_what_a_failed_restore_leaves_is_explained_and_can_be_destroyed(shared_storage, monkeypatch):
    monkeypatch.setattr(snapshots, "_PART_RECORDS", 100)
    with rollstore.open("queue://") as source:
        source.write([{"n": number} for number in range(1000)])
        source.snapshot("saved")
    Path("saved").write_bytes(with_a_flipped_bit(Path("saved").read_bytes()))
    name = shared_storage.pop("name", "rollouts")
    Path("storage.yaml").write_text(json.dumps(shared_storage))
    with rollstore.open(shared_storage, name=f"{name}-other") as other:
        other.write({"n": 0})
        assert "is damaged" in fails(f"rollstore restore saved storage.yaml --name {name}")
        assert "a restore or copy has not finished" in fails(f"rollstore stats storage.yaml --name {name}")
        assert "--yes" in fails(f"rollstore destroy storage.yaml --name {name}")
        succeeds(f"rollstore destroy storage.yaml --name {name} --yes")
        assert "has not finished" not in fails(f"rollstore stats storage.yaml --name {name}")
        assert other.take(1)["n"].tolist() == [0]


def damage(name, table="log", column="header"):
    connection = sqlite3.connect("buffer.db")
    with connection:
        connection.execute(
            f"UPDATE rollstore_{table} SET {column} = substr({column}, 1, length({column}) - 1) "
            "WHERE buffer = (SELECT buffer FROM rollstore_buffers WHERE name = ?)",
            [name.encode()],
        )
    connection.close()


class WithOnlyWhatIsRequired(SQLiteBackend):
    names, destroy = rollstore.Backend.names, rollstore.Backend.destroy


def test_a_backend_without_the_optional_methods_says_what_it_cannot_do(queue, monkeypatch):
    monkeypatch.setitem(sys.modules, "own_backend", sys.modules[__name__])
    Path("own.yaml").write_text("storage_type: own_backend:WithOnlyWhatIsRequired\npath: buffer.db")
    assert "cannot list its buffers" in fails("rollstore list own.yaml")
    assert "cannot remove a buffer" in fails("rollstore destroy own.yaml --yes")
    assert result_of("rollstore copy own.yaml copy.db")["records"] == 10


def test_list_finds_the_file_of_other_software_and_refuses_memory():
    Path("theirs.jsonl").write_text('{"x": 1}\n')
    assert [each["size"] for each in result_of("rollstore list theirs.jsonl")] == [1]
    assert os.listdir() == ["theirs.jsonl"]
    assert "URL of its server" in fails("rollstore list queue://")


@pytest.mark.parametrize(("answer", "stays"), [("\n", True), ("y\n", False)])
def test_on_a_terminal_destroy_asks_and_no_is_the_default(queue, answer, stays):
    code, _, err = on_terminal("rollstore destroy buffer.db", answer)
    assert "This removes 'default' at buffer.db and its 10 records for good. Go on? [y/N]" in err
    assert (code, len(result_of("rollstore list buffer.db"))) == (stays, stays)


@pytest.mark.parametrize(
    "command",
    [
        "destroy buffer.db",
        "set-aside delete buffer.db --all",
        "release buffer.db --mark start",
        "release buffer.db --client learner",
        "release buffer.db --subscription logger",
        "configure buffer.db subscriptions=trainer",
        "configure buffer.db capacity=5 on_full=evict",
    ],
)
def test_without_a_terminal_nothing_is_lost_unless_yes_is_given(queue, command):
    def state():
        return [queue.stats()[name] for name in ("size", "subscriptions", "marks", "settings")]

    queue.lease(1, subscription="logger")
    before = state()
    assert "nothing was changed: add --yes" in fails(f"rollstore {command}")
    assert state() == before
    succeeds(f"rollstore {command} --yes")
    assert result_of("rollstore list buffer.db") == [] if "destroy" in command else state() != before


def test_configure_reads_values_as_people_type_them(queue):
    line = """max-bytes=1e6 capacity=none subscriptions=logger,trainer,on keep_consumed=true lease_seconds=2.5
        'wait_for={on: [no, 010]}' 'frames={obs: null, image: 0}' 'fields={obs: "float32[17]"}'
        indexed=[a,b]"""
    succeeds(f"rollstore configure buffer.db {line}")
    expected = {
        "max_bytes": 1_000_000,
        "capacity": None,
        "subscriptions": ["logger", "on", "trainer"],
        "keep_consumed": True,
        "lease_seconds": 2.5,
        "wait_for": {"on": ["010", "no"]},
        "frames": {"obs": None, "image": 0},
        "fields": {"obs": "float32[17]"},
        "indexed": ["a", "b"],
    }
    assert expected.items() <= queue.stats()["settings"].items()
    shown = [line.split(None, 1) for line in succeeds("rollstore configure buffer.db").splitlines()]
    before = queue.stats()["settings"]
    succeeds("rollstore configure buffer.db " + " ".join(f"'{name}={value}'" for name, value in shown))
    assert queue.stats()["settings"] == before  # so what it shows can be typed again


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ("capacty=5", "did you mean 'capacity'"),
        ("capacity", "NAME=VALUE"),
        ("capacity=", "NAME=VALUE"),
        ("capacity=5 capacity=6", "once"),
        ("capacity=1,000", "capacity cannot be '1,000'"),
        ("wait_for={trainer:", "in quotes"),
        ("min_size=500", "above capacity=100"),
        ("subscriptions=${NAMES} --yes", "unresolved"),
        ("seed=1", "unknown stored setting"),
    ],
)
def test_configure_refuses_a_bad_setting_and_with_it_the_good_ones(queue, settings, complaint):
    assert complaint in fails(f"rollstore configure buffer.db max_uses=3 {settings}")
    assert queue.stats()["settings"]["max_uses"] is None


def test_configure_works_through_a_config_file_that_disagrees_and_says_so(queue):
    Path("run.yaml").write_text("path: buffer.db\ncapacity: 50")
    assert "The config file has capacity=50" in typed("rollstore configure run.yaml").err
    assert typed("rollstore configure run.yaml capacity=50") == (0, "capacity  50\n", "")
    rollstore.open("run.yaml").close()


def test_set_aside_touches_no_other_record(queue):
    assert "not set aside in 'default': 3, 99." in fails("rollstore set-aside delete buffer.db 3 10 99 --yes")
    assert "one of ids, --reason and --all" in fails("rollstore set-aside delete buffer.db --yes", 2)
    assert "one of ids, --reason and --all" in fails("rollstore set-aside requeue buffer.db 10 --all", 2)
    assert "not an id" in fails("rollstore set-aside requeue buffer.db 10,11", 2)
    assert (len(queue), len(queue.set_aside())) == (10, 2)
    _, out, err = typed("rollstore set-aside list buffer.db -n 1")
    assert (out.count("oops"), "Set aside: 2 records. These are the oldest 1" in err) == (1, True)


def test_set_aside_shows_and_chooses_by_reason(queue):
    queue.reconfigure(max_deliveries=1)
    with pytest.raises(ZeroDivisionError), queue.lease(1, subscription="logger"):
        raise ZeroDivisionError

    def listed(flags=""):
        return {
            each["id"]: each["reason"] for each in result_of(f"rollstore set-aside list buffer.db {flags}")
        }

    assert listed() == {0: "failed", 10: "lacking_fields", 11: "lacking_fields"}
    assert listed("--reason Failed") == {0: "failed"}
    assert "id 0, reason 'failed'" in succeeds("rollstore set-aside list buffer.db")
    assert "did you mean 'failed'" in fails("rollstore set-aside delete buffer.db --reason faild --yes")
    assert result_of("rollstore set-aside delete buffer.db --reason incomplete --yes") == {"records": 0}
    assert result_of("rollstore set-aside delete buffer.db --reason lacking_fields --yes") == {"records": 2}
    assert result_of("rollstore set-aside requeue buffer.db --reason failed") == {"records": 1}
    assert (listed(), len(queue)) == ({}, 10)


def test_a_record_that_is_requeued_while_the_operator_is_asked_stays(queue, monkeypatch):
    monkeypatch.setattr("rollstore._cli.set_aside.asking", lambda yes: lambda _: queue.requeue([10]))
    assert result_of("rollstore set-aside delete buffer.db --all") == {"records": 1}
    assert queue.get([10, 11]).ids.tolist() == [10]


def test_damaged_records_that_are_set_aside_can_be_listed_and_deleted(queue):
    damage("default", "chunks", "data")
    assert [bool(each["error"]) for each in result_of("rollstore set-aside list buffer.db")] == [True, True]
    assert result_of("rollstore set-aside delete buffer.db --all --yes") == {"records": 2}


def test_release_voids_the_leases_of_one_subscription(queue):
    kept, lost = queue.lease(1, subscription="trainer"), queue.lease(3, subscription="logger")
    assert succeeds("rollstore release buffer.db --subscription logger --yes") == "Gave back 3 records.\n"
    kept.ack()
    with pytest.raises(rollstore.LeaseLostError):
        lost.ack()
    assert "did you mean 'logger'" in fails("rollstore release buffer.db --subscription loger")
    assert "did you mean 'start'" in fails("rollstore release buffer.db --mark stat")
    assert "give one of" in fails("rollstore release buffer.db", 2)


@pytest.fixture(params=["own.db", "own.jsonl", "served queue://", "served own.db"])
def storage(request):
    if not request.param.startswith("served"):
        yield request.param
        return
    with rollstore.serve(request.param.split()[1]) as server:
        yield server.url


def test_release_frees_what_one_client_holds(storage, opened):
    hung = opened(rollstore.open(storage, label="hung", capacity=8))
    healthy = opened(rollstore.open(storage, label="healthy"))
    healthy.write([{"n": n} for n in range(4)])
    lost, kept = hung.lease(3), healthy.lease(1)
    hung.reserve(4)
    assert "did you mean 'hung'" in fails(f"rollstore release {storage} --client hunk")
    assert "of 3 records fails, and reserved room for 4" in fails(
        f"rollstore release {storage} --client hung"
    )
    assert result_of(f"rollstore release {storage} --client hung --yes") == {"records": 3}
    healthy.write([{"n": n} for n in range(4, 8)], timeout=0)
    kept.ack()
    with pytest.raises(rollstore.LeaseLostError):
        lost.ack()
    assert healthy.take(7, timeout=0)["n"].tolist() == [0, 1, 2, 4, 5, 6, 7]


def test_release_of_the_last_writer_tells_the_readers(open_sqlite):
    hung, reader = open_sqlite(label="hung", lease_seconds=3600), open_sqlite()
    hung.acquire()
    assert "readers get WriterLostError" in fails("rollstore release buffer.db --client hung")
    succeeds("rollstore release buffer.db --client hung --yes")
    with pytest.raises(rollstore.WriterLostError):
        reader.take(1, timeout=0)


def test_release_takes_an_id_where_clients_share_a_label(open_sqlite):
    first, second = open_sqlite(label="same"), open_sqlite(label="same")
    first.write([{"n": n} for n in range(3)])
    first.lease(1)
    kept = second.lease(2)
    assert "the 2 clients called 'same'" in fails("rollstore release buffer.db --client same")
    [one] = [each["id"] for each in first.stats()["clients"] if each["leases"][0]["records"] == 1]
    assert result_of(f"rollstore release buffer.db --client {one} --yes") == {"records": 1}
    kept.ack()
    assert second.take(1, timeout=0)["n"].tolist() == [0]


@pytest.mark.parametrize("command", ["copy buffer.db", "restore saved"])
def test_a_new_buffer_has_the_settings_that_were_given_or_is_not_made(queue, storage, command):
    queue.snapshot("saved")
    assert "above capacity=100" in fails(f"rollstore {command} {storage} --set min_size=500")
    assert result_of(f"rollstore list {storage}") == [] if "://" in storage else not [*Path().glob("own*")]
    succeeds(f"rollstore {command} {storage} --set capacity=none --set min_size=5")
    settings = result_of(f"rollstore configure {storage}")
    assert (settings["capacity"], settings["min_size"], settings["required_fields"]) == (None, 5, ["reward"])


@pytest.mark.parametrize(("file", "complaint"), [("cut", "cut short"), ("missing", "no such file")])
def test_a_snapshot_that_is_cut_short_or_missing_creates_no_file(queue, file, complaint):
    queue.snapshot("saved")
    Path("cut").write_bytes(Path("saved").read_bytes()[:-20])
    assert complaint in fails(f"rollstore restore {file} new/restored.db")
    with pytest.raises(rollstore.RollstoreError, match=complaint):
        rollstore.restore(file, "new/restored.db")
    assert not Path("new").exists()


def test_serve_takes_a_size_with_a_unit():
    assert "at least 2 MiB, got 1,500,000 bytes" in fails("rollstore serve new.db --max-message 1.5MB")
    assert "'1.5GB'" in fails("rollstore serve new.db --max-message 4G")
    assert os.listdir() == []


def test_copy_frees_leases_in_the_copy_alone_and_never_adds_to_a_buffer(queue):
    lease = queue.lease(2, subscription="trainer")
    succeeds("rollstore copy buffer.db buffer.db --new-name second")
    lease.ack()
    with rollstore.open("buffer.db", name="second") as copy:
        assert_is_whole(copy, *queue.filled)
    Path("theirs.jsonl").write_text('{"x": 1}\n')
    for dest in ("buffer.db", "theirs.jsonl"):
        assert "already exists" in fails(f"rollstore copy buffer.db {dest}")
    assert "would end with this command" in fails("rollstore copy buffer.db queue://")
    succeeds("rollstore copy buffer.db larger.jsonl --set capacity=500")
    assert result_of("rollstore configure larger.jsonl")["capacity"] == 500


def test_import_of_a_queue_says_what_it_leaves_behind(queue):
    [warning] = import_data("buffer.db", "imported.db").warnings
    for words in (
        "set aside (2)",
        "acknowledgements of 'trainer',",
        "marks 'start'",
        "capacity",
        "rollstore copy",
    ):
        assert words in warning
    assert import_data("imported.db", "again.db").warnings == []


def test_rollstore_url_stands_in_for_a_buffer_that_is_left_out(queue, monkeypatch):
    assert "ROLLSTORE_URL" in fails("rollstore stats", 2)
    assert "FILE" in fails("rollstore snapshot buffer.db", 2)
    monkeypatch.setenv("ROLLSTORE_URL", "buffer.db")
    assert result_of("rollstore stats")["size"] == 10
    assert result_of("rollstore query 'SELECT count(*) AS n FROM records'") == [{"n": 10}]
    assert result_of("rollstore configure capacity=70 max_uses=9")["capacity"] == 70
    assert result_of("rollstore set-aside requeue 10 11") == {"records": 2}
    assert result_of("rollstore copy other.db")["records"] == 12
    assert result_of("rollstore configure other.db capacity=80")["capacity"] == 80  # an argument wins
    assert queue.stats()["settings"]["capacity"] == 70
    assert "not a snapshot" in fails("rollstore snapshot other.db")
    assert "it is empty" in fails("rollstore destroy '' --yes", 2)


def test_version():
    assert succeeds("rollstore --version") == f"rollstore {version('rollstore')}\n"


def test_the_shell_completes_commands():
    asked = {
        "_ROLLSTORE_COMPLETE": "complete_bash",
        "COMP_WORDS": "rollstore set-aside re",
        "COMP_CWORD": "2",
    }
    command = [sys.executable, "-m", "rollstore"]
    assert subprocess.check_output(command, env=os.environ | asked, text=True).split() == ["requeue"]
