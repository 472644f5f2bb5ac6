"""Local files under kills, a full disk, damage and races."""

import fcntl
import itertools
import json
import multiprocessing
import os
import resource
import signal
from pathlib import Path

import pytest

import rollstore
from rollstore import BackendError, Chunk, CorruptionError
from rollstore_backends.jsonl import JsonlBackend

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
FORK = multiprocessing.get_context("fork")


@pytest.fixture
def file(tmp_path):
    return tmp_path / "data.jsonl"


def chunk(*numbers):
    return Chunk.from_records({"n": number} for number in numbers)


def numbers_in(file):
    return [json.loads(line)["n"] for line in file.read_bytes().splitlines()]


def started(action, *args):
    process = FORK.Process(target=action, args=args, daemon=True)
    process.start()
    return process


def exit_code(process):
    process.join(120)
    process.kill()
    return process.exitcode


def killed_at(step, action, *args):
    """Run `action`, with a SIGKILL before its nth change on disk, or part of the way through a write."""

    def die_at(name, steps):
        real = getattr(os, name)

        def call(*arguments, **keywords):
            if next(steps) == step:
                os.kill(os.getpid(), signal.SIGKILL)
            # The journal's head is too small for a kill to tear.
            if "write" in name and arguments[1:] and not (arguments[2:] == (0,) and len(arguments[1]) == 20):
                for eighths in (1, 4, 7):
                    if next(steps) == step:
                        real(arguments[0], arguments[1][: len(arguments[1]) * eighths // 8], *arguments[2:])
                        os.kill(os.getpid(), signal.SIGKILL)
            return real(*arguments, **keywords)

        setattr(os, name, call)

    def child():
        steps = itertools.count()
        for name in ("write", "pwrite", "rename", "replace", "ftruncate"):
            die_at(name, steps)
        action(*args)

    code = exit_code(started(child))
    assert code in (0, -signal.SIGKILL)
    return code != 0


@pytest.mark.parametrize("theirs", [[], [77]], ids=["alone", "others-append-afterwards"])
def test_a_kill_at_any_point_of_an_append_leaves_all_of_it_or_none(tmp_path, theirs):
    outcomes = set()
    for step in itertools.count():
        file = tmp_path / f"{step}.jsonl"
        backend = JsonlBackend(str(file), "default")
        backend.append(b"one", {"a": chunk(1)})
        killed = killed_at(step, backend.append, b"two", {"b": chunk(2, 3), "c": chunk(4, 5, 6)})
        with file.open("a") as stream:
            stream.writelines(json.dumps({"n": number}) + "\n" for number in theirs)
        committed = backend.append(b"three", {"d": chunk(9)}) == 3
        assert numbers_in(file) == [1, *([2, 3, 4, 5, 6] if committed else []), *theirs, 9]
        assert [each is not None for each in backend.load("abcd")] == [True, committed, committed, True]
        assert [record["n"] for _, each in backend.unlogged() for record in each.records()] == theirs
        outcomes.add(committed)
        if not killed:
            break
    assert outcomes == {False, True}


def test_a_kill_at_any_point_of_opening_a_file_loses_and_repeats_no_line(tmp_path):
    content = "".join(f'{{"n": {number}}}\n' for number in range(1100))
    for step in itertools.count(step=2):
        file = tmp_path / f"{step}.jsonl"
        file.write_text(content)
        killed = killed_at(step, rollstore.open, file)
        file.write_text(content + '{"n": 1100}\n')
        with rollstore.open(file) as buffer:
            assert buffer.take(len(buffer))["n"].tolist() == list(range(1101))
        if not killed:
            break
    assert step > 20


def test_a_kill_at_any_point_of_a_rewrite_loses_nothing(tmp_path):
    for step in itertools.count():
        file = tmp_path / f"{step}.jsonl"
        backend = JsonlBackend(str(file), "default")
        backend.append(b"old" * 100_000, {"a": chunk(1)})
        backend.append(b"new", {})
        killed = killed_at(step, backend.trim, 2)
        assert backend.append(b"next", {}) == 3
        again = JsonlBackend(str(file), "default")
        assert again.headers(2, 9) == [(2, b"new"), (3, b"next")]
        assert again.load(["a"])[0].records() == [{"n": 1}]
        if not killed:
            break
    assert Path(f"{file}.rollstore/first/journal").stat().st_size < 1000


def test_opening_drops_our_torn_tail(file):
    with rollstore.open(file) as buffer:
        buffer.write({"n": 1})
    assert killed_at(7, JsonlBackend(str(file), "default").append, b"header", {"a": chunk(2, 3)})
    assert file.read_bytes() == b'{"n":1}\n{"n":2}\n{"n":3'
    with rollstore.open(file) as buffer:
        assert len(buffer) == 1
    assert file.read_bytes() == b'{"n":1}\n'


@pytest.mark.parametrize(
    ("header", "count"), [(b"h", 5000), (b"h", 300), (b"h" * 9000, 1)], ids=["copy", "lines", "journal"]
)
def test_a_full_disk_leaves_no_part_of_the_write(file, header, count):
    backend = JsonlBackend(str(file), "default")
    backend.append(b"one", {"a": chunk(*range(600))})

    def child():
        resource.setrlimit(resource.RLIMIT_FSIZE, (8192, resource.RLIM_INFINITY))
        with pytest.raises(OSError, match="too large"):
            backend.append(header, {"b": chunk(*range(count))})
        assert numbers_in(file) == list(range(600))
        assert backend.append(b"two", {"c": chunk(600)}) == 2

    assert exit_code(started(child)) == 0
    assert backend.headers(1, 9) == [(1, b"one"), (2, b"two")]
    assert numbers_in(file) == list(range(601))


def test_a_retried_append_repeats_no_line(file):
    backend, other = (JsonlBackend(str(file), "default") for _ in range(2))
    backend.append(b"one", {"a": chunk(1)})
    other.append(b"one", {"a": chunk(1)})
    other.drop(["a"])
    assert backend.append(b"one", {"a": chunk(1)}) == 3
    assert other.load(["a"])[0].records() == [{"n": 1}]
    assert numbers_in(file) == [1]


def test_a_held_lock_stops_writers_for_a_bounded_time_and_readers_not_at_all(file):
    backend = JsonlBackend(str(file), "default", lock_timeout=0.05)
    backend.append(b"one", {})
    with open(f"{file}.rollstore/first/pending") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        assert backend.headers(1, 9) == [(1, b"one")]
        with pytest.raises(BackendError, match=r"locked by another process for 0\.05 s"):
            backend.append(b"two", {})


def test_processes_that_open_write_take_and_compact_at_once_get_each_record_once(file, tmp_path):
    file.write_text("".join(f'{{"n": {number}}}\n' for number in range(3000)))

    def work(worker):
        taken = []
        with rollstore.open(file) as buffer:
            for step in range(150):
                buffer.write({"n": 3000 + 150 * worker + step})
                taken += buffer.take(6, timeout=60)["n"].tolist()
                if step % 20 == 0:
                    buffer.compact()
        (tmp_path / f"taken-{worker}").write_text(json.dumps(taken))

    workers = [started(work, worker) for worker in range(4)]
    assert [exit_code(worker) for worker in workers] == [0] * 4
    taken = [number for path in tmp_path.glob("taken-*") for number in json.loads(path.read_text())]
    assert sorted(taken) == sorted(numbers_in(file)) == list(range(3600))


def test_a_forked_child_writes_through_its_parents_handle(file):
    with rollstore.open(file) as buffer:
        buffer.write({"n": 1})
        assert exit_code(started(buffer.write, {"n": 2})) == 0
        buffer.write({"n": 3})
        assert buffer.take(3)["n"].tolist() == numbers_in(file) == [1, 2, 3]


def test_the_bookkeeping_of_a_drained_queue_stays_small(file):
    backend = JsonlBackend(str(file), "default")
    for number in range(500):
        backend.trim(backend.append(bytes(2000), {str(number): chunk(number)}))
        backend.drop([str(number)])
    assert sum(path.stat().st_size for path in Path(f"{file}.rollstore/first").iterdir()) < 50_000
    assert numbers_in(file) == list(range(500))


@pytest.mark.parametrize("part", ["", ".rollstore/first/journal", ".rollstore/first/buffer.json"])
def test_every_flipped_byte_and_every_truncation_is_found(file, part, monkeypatch):
    monkeypatch.setattr("time.sleep", lambda seconds: None)
    file.write_text('{"n": 1}\n')
    backend = JsonlBackend(str(file), "default")
    for _, found in backend.unlogged():
        backend.append(b"one", {"a": found})
    backend.append(b"two", {"b": chunk(2.5, float("nan"))})
    damaged = Path(f"{file}{part}")
    good = damaged.read_bytes()
    for at in range(len(good)):
        for bad in (good[:at], good[:at] + bytes([good[at] ^ 1 << at % 8]) + good[at + 1 :]):
            damaged.write_bytes(bad)
            with pytest.raises(CorruptionError, match=damaged.name):
                backend = JsonlBackend(str(file), "default")
                backend.headers(1, 9), backend.load(["a", "b"])
            assert damaged.read_bytes() == bad


@pytest.mark.parametrize("rewritten", [False, True])
def test_a_damaged_journal_stops_writes_and_still_gives_what_is_intact(file, rewritten):
    backend = JsonlBackend(str(file), "default")
    backend.append(bytes(100_000), {})
    for number in (2, 3, 4):
        backend.append(b"header %d" % number, {str(number): chunk(number)})
    backend.trim(2 if rewritten else 1)
    journal = Path(f"{file}.rollstore/first/journal")
    journal.write_bytes(journal.read_bytes().replace(b"header 3", b"header 7"))
    backend = JsonlBackend(str(file), "default", create=False)
    assert backend.headers(2, 1) + backend.headers(4, 1) == [(2, b"header 2"), (4, b"header 4")]
    assert backend.chunk_keys() == (["2", "3", "4"] if rewritten else ["2", "4"])
    assert backend.load(["4"])[0].records() == [{"n": 4}]
    for call in (
        lambda: backend.headers(3, 1),
        lambda: backend.headers(4, 9),
        lambda: backend.append(b"", {}),
    ):
        with pytest.raises(CorruptionError, match="journal is damaged at byte"):
            call()


def test_damage_names_its_lines_and_spares_the_other_records(file):
    with rollstore.open(file) as buffer:
        for numbers in ([1], [2, 3], [4]):
            buffer.write([{"n": number} for number in numbers])
    file.write_text(file.read_text().replace("3", "7"))
    with rollstore.open(file) as buffer:
        assert buffer.take(1, strategy="lifo")["n"].tolist() == [4]
        with pytest.raises(CorruptionError, match=r"data\.jsonl is damaged or was edited in lines 2 to 3"):
            buffer.take(3)


def test_nothing_is_written_to_a_file_that_was_cut_short(file):
    with rollstore.open(file) as buffer:
        buffer.write({"n": 1})
        os.truncate(file, 3)
        with pytest.raises(CorruptionError, match="has 3 of its 8 bytes"):
            buffer.write({"n": 2})
    assert file.stat().st_size == 3
