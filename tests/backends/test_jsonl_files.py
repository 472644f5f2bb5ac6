"""Files that users made, and the buffers that share a path."""

import json
import math
import os
import pickle
import re
import zlib
from pathlib import Path

import pytest

import rollstore
from rollstore import ConfigError, CorruptionError, RecordError
from rollstore_backends.jsonl import JsonlBackend

SOLUTIONS = Path(__file__).parents[3] / "shared/data/llm/gsm8k_model_solutions.jsonl"


@pytest.fixture
def file(tmp_path):
    return tmp_path / "data.jsonl"


def lines(numbers):
    return b"".join(b'{"n": %d}\n' % number for number in numbers)


def add(file, data):
    with file.open("ab") as stream:
        stream.write(data)


def drain(file, **settings):
    with rollstore.open(file, **settings) as buffer:
        return buffer.take(len(buffer), timeout=0)["n"].tolist() if len(buffer) else []


def write(file, *numbers, **settings):
    with rollstore.open(file, **settings) as buffer:
        buffer.write([{"n": number} for number in numbers])


def destroy(file, name="default"):
    JsonlBackend(str(file), name, create=False).destroy()


def on_disk(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def test_taking_records_leaves_the_lines_and_is_remembered(file):
    file.write_bytes(lines(range(3000)))
    with rollstore.open(file) as buffer:
        assert buffer.take(1500)["n"].tolist() == list(range(1500))
        buffer.compact()
    assert drain(file) == list(range(1500, 3000))
    assert drain(file) == []
    assert file.read_bytes() == lines(range(3000))


@pytest.mark.parametrize(
    "content",
    [
        b'\xef\xbb\xbf{"n": 1}\n\xef\xbb\xbf{"n": 2}\n',
        b'{"n": 1}\r\n{"n": 2}\r\n',
        b'{"n": 1}\r{"n": 2}\r',
        b'\n \t\n  {"n": 1} \n\n{"n": 2}\n\n  ',
        b'{"n": 1}\n{"n": 2, "brace": "{\\"{"}',
        b"\n" * 3000 + '{"n": 1, "text": "a\u2028b\x85"}\n{"n": 2}\n'.encode(),
        b'{"n": 1, "text": "' + b"long" * 300_000 + b'"}\n{"n": 2}\n',
    ],
    ids=["bom", "crlf", "cr", "blanks", "no-last-newline", "unicode-breaks", "long"],
)
def test_files_as_other_programs_save_them_are_read_and_extended(file, content):
    file.write_bytes(content)
    write(file, 3)
    assert drain(file) == [1, 2, 3]
    assert file.read_bytes().startswith(content)
    assert json.loads(file.read_bytes().splitlines()[-1]) == {"n": 3}


def test_numbers_as_python_writes_them_are_read(file):
    file.write_text(json.dumps({"nan": math.nan, "ends": [math.inf, -math.inf], "big": 2**70 + 1}))
    with rollstore.open(file) as buffer:
        (record,) = buffer.take(1).records()
    assert math.isnan(record.pop("nan"))
    assert record == {"ends": [math.inf, -math.inf], "big": 2**70 + 1}


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"n": 1,, }\n', "column 9"),
        (b'{"n": \n', "not one JSON object"),
        (b"{'n': 1}", "not one JSON object"),
        (b'{"n": 1}{"n": 2}\n', "Extra data"),
        (b'[{"n": 1}]', "expected a JSON object"),
        (b'{"n": "\xe9"}\n', "not UTF-8"),
        (b'{"n": "\\ud800"}\n', "field 'n'.*lone surrogate"),
        (b'{"n": ' + b"[" * 100_000 + b"]" * 100_000 + b"}\n", "nested"),
        (b'{"n": "' + b"x" * 400_000 + b'"}\n', "max_line_bytes = 300,000"),
    ],
    ids=range(9),
)
def test_a_broken_line_is_named_and_can_be_mended(file, line, cause):
    good = lines(range(2000)) + b"\r\n"
    file.write_bytes(good + line)
    with pytest.raises(RecordError, match=rf"{re.escape(str(file))}, line 2002: .*{cause}"):
        rollstore.open(file, options={"max_line_bytes": 300_000})
    assert file.read_bytes() == good + line
    file.write_bytes(good + lines([2000]))
    assert drain(file) == list(range(2001))


def test_utf_16_is_refused_with_the_remedy(file):
    file.write_text('{"n": 1}\n', "utf-16")
    with pytest.raises(RecordError, match=r"line 1: .*UTF-16.*save the file as UTF-8"):
        rollstore.open(file)


def test_a_write_after_a_torn_last_line_is_whole_and_destroys_nothing(file, caplog):
    torn = lines([1, 2]) + b'{"n": 3, "text": "} caf\xc3'
    file.write_bytes(torn)
    write(file, 4)
    assert "line 3 is unfinished" in caplog.text
    assert file.read_bytes() == torn + b'\n{"n":4}\n'
    add(file, lines([5]))
    assert drain(file) == [1, 2, 4, 5]


def test_a_line_that_was_unfinished_is_read_once_it_is_finished(file):
    file.write_bytes(lines([1]) + b'{"n": 2')
    assert drain(file) == [1]
    add(file, b"3}\n")
    assert drain(file) == [23]


def test_lines_that_others_append_between_ours_are_read_once_at_the_next_opening(file):
    with rollstore.open(file) as buffer:
        for number in (0, 2, 4):
            buffer.write({"n": number})
            add(file, lines([number + 1]))
    assert drain(file) == [0, 2, 4, 1, 3, 5]
    assert drain(file) == []


def test_lines_that_did_not_fit_are_read_once_there_is_room(file, caplog):
    with rollstore.open(file, capacity=5) as buffer:
        add(file, lines(range(8)))
        rollstore.open(file).close()
        assert "they do not fit" in caplog.text
        buffer.reconfigure(capacity=100)
    add(file, lines([8]))
    assert drain(file) == list(range(9))


def test_looking_at_a_file_leaves_no_trace(file, tmp_path):
    file.write_bytes(lines(range(1500)) + b'{"n"')
    before = on_disk(tmp_path)
    with rollstore.open(file, create=False) as buffer:
        buffer.stats()
        buffer.sample(3)
        assert [n for batch in buffer.scan(400) for n in batch["n"]] == list(range(1500))
        with pickle.loads(pickle.dumps(buffer)) as copy:
            assert len(copy) == 1500
    assert on_disk(tmp_path) == before


def test_looking_for_a_missing_file_makes_nothing(tmp_path):
    with pytest.raises(ConfigError, match="no buffer"):
        rollstore.open(tmp_path / "folder/data.jsonl", create=False)
    assert not on_disk(tmp_path)


def test_a_look_becomes_a_buffer_at_the_first_change_and_a_rival_is_refused(file):
    file.write_bytes(lines(range(4)))
    second = rollstore.open(file, create=False)
    assert drain(file, create=False) == [0, 1, 2, 3]
    with pytest.raises(ConfigError, match="Open it again"), second:
        second.take(1)
    assert drain(file) == []


def test_names_stay_data_and_the_first_has_the_file(file, tmp_path):
    names = ["Trinity", "trinity", "first", "", "../../up", "a/b", "\"'\0", "缓冲", "x" * 1000]
    for number, name in enumerate(names):
        write(file, number, name=name)
    assert file.read_bytes() == b'{"n":0}\n'
    assert sorted(os.listdir(tmp_path)) == ["data.jsonl", "data.jsonl.rollstore"]
    with pytest.raises(ConfigError, match="'缓冲'"):
        rollstore.open(file, create=False)
    destroy(file, "Trinity")
    destroy(file, "a/b")
    assert [drain(file, name=name) for name in names] == [[], [1], [2], [3], [4], [], [6], [7], [8]]


def test_destroying_a_buffer_of_our_own_leaves_nothing(file, tmp_path):
    write(file, 1)
    destroy(file)
    assert not on_disk(tmp_path)


@pytest.mark.parametrize("later", [b"", lines([4])])
def test_destroying_leaves_the_lines_of_others(file, tmp_path, later):
    file.write_bytes(lines([1, 2]))
    write(file, 3)
    add(file, later)
    write(file, 5)
    destroy(file)
    assert on_disk(tmp_path) == {file: lines([1, 2]) + later}


def test_destroying_leaves_a_file_that_replaced_ours(file, tmp_path):
    write(file, 1)
    file.write_bytes(lines(range(9)))
    destroy(file)
    assert on_disk(tmp_path) == {file: lines(range(9))}


def test_a_replaced_or_removed_file_is_not_taken_for_the_old_one(file):
    file.write_bytes(lines([1, 2]))
    drain(file)
    file.write_bytes(lines([3, 4, 5]))
    with pytest.raises(CorruptionError, match=r"has changed.*To start afresh"):
        rollstore.open(file)
    file.unlink()
    with pytest.raises(CorruptionError, match=r"is missing.*To start afresh"):
        rollstore.open(file)


def test_a_newer_format_is_refused_untouched(file, tmp_path):
    write(file, 1)
    label = {
        "format": 2,
        "name": "default",
        "identity": "i",
        "checksum": zlib.crc32(b"2 i default"),
        "new": 1,
    }
    Path(f"{file}.rollstore/first/buffer.json").write_text(json.dumps(label))
    before = on_disk(tmp_path)
    for name in ("default", "other"):
        with pytest.raises(ConfigError, match=r"version 2.*upgrade"):
            rollstore.open(file, name=name)
    assert on_disk(tmp_path) == before


def test_every_way_to_name_a_local_file_finds_it(file, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "link.jsonl").symlink_to(file)
    paths = ["data.jsonl", "link.jsonl", f"file://{file}", "jsonl:///data.jsonl"]
    for number, path in enumerate(paths):
        write(path, number, options={"fsync": True})
    assert drain(file) == [0, 1, 2, 3]


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"options": {"fsync": "sometimes"}}, "fsync must be true or false"),
        ({"options": {"lock_timeout": "soon"}}, "lock_timeout"),
        ({"options": {"max_line_bytes": 0}}, "max_line_bytes"),
        ({"options": {"storage_options": "key"}}, "storage_options"),
        ({"path": "data.jsonl.gz"}, "compressed"),
        ({"path": "."}, "not a regular file"),
        ({"path": "nonesuch://data.jsonl"}, "nonesuch"),
    ],
)
def test_bad_settings_are_refused_before_anything_is_made(tmp_path, monkeypatch, settings, cause):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ConfigError, match=cause):
        rollstore.open("data.jsonl", storage_type="jsonl", **settings)
    assert not on_disk(tmp_path)


@pytest.mark.skipif(not SOLUTIONS.exists(), reason="../shared is absent")
def test_a_real_data_set_reads_as_json_reads_it(file):
    file.write_bytes(SOLUTIONS.read_bytes())
    with rollstore.open(file, create=False) as buffer:
        records = [record for batch in buffer.scan(500) for record in batch.records()]
    assert records == [json.loads(line) for line in file.read_bytes().splitlines()]
