"""Trinity's files: the folder of a FileWrapper, which it loads with `datasets`, and its old databases."""

import sys

import numpy as np
import pytest

import rollstore
from rollstore_contrib.trinity import BufferConfig, DBWrapper, FileWrapper, StorageConfig, install
from tests.contrib.data import samples
from tests.support import manual

ROWS = [{"key": 1}, {"key": 2}]


def write(path, rows):
    """Returns all that the file then holds."""
    file = FileWrapper(StorageConfig(name="out", path=str(path)), BufferConfig())
    try:
        file.write(rows)
        return file.read()
    finally:
        file.close()


def names_in(folder):
    return sorted(path.name for path in folder.iterdir())


@pytest.mark.parametrize("name", ["buffer.jsonl", "buffer.json", "train.jsonl"])
def test_datasets_loads_the_lines_and_nothing_else(tmp_path, name, monkeypatch):
    import datasets

    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    for row in ROWS:
        write(tmp_path / "out" / name, [row])
    loaded = datasets.load_dataset(str(tmp_path / "out"), split="train", cache_dir=tmp_path / "cache")
    assert loaded.to_list() == ROWS


def test_a_visible_folder_as_0_1_0_made_it_stays_in_use(tmp_path):
    with rollstore.open(tmp_path / "out.jsonl") as buffer:
        buffer.write([{"key": 0}, {"key": np.int8(1)}])
        buffer.take(1)
    rows = write(tmp_path / "out.jsonl", ROWS[1:])
    assert rows == ROWS
    assert rows[0]["key"].dtype == np.int8
    assert names_in(tmp_path) == ["out.jsonl", "out.jsonl.rollstore"]
    (tmp_path / "out.jsonl.rollstore").rename(tmp_path / ".out.jsonl.rollstore")
    assert write(tmp_path / "out.jsonl", []) == ROWS


def test_a_plain_handle_shares_the_hidden_folder(tmp_path):
    write(tmp_path / "out.jsonl", ROWS)
    with rollstore.open(tmp_path / "out.jsonl") as buffer:
        assert buffer.take(1)["key"].tolist() == [1]
        assert write(tmp_path / "out.jsonl", []) == ROWS[1:]
        assert names_in(tmp_path) == [".out.jsonl.rollstore", "out.jsonl"]
        buffer.destroy()
    assert names_in(tmp_path) == []


def test_a_line_with_a_path_is_not_taken_for_a_config_file(tmp_path):
    write(tmp_path / "out.json", [{"path": "a.png"}])
    assert write(tmp_path / "out.json", []) == [{"path": "a.png"}]


def test_install_says_what_it_needs(monkeypatch):
    monkeypatch.setitem(sys.modules, "trinity.buffer.ray_wrapper", None)
    with pytest.raises(rollstore.ConfigError, match=r"needs Trinity-RFT 0\.2\.1"):
        install()


def test_a_wrapper_reads_an_old_database_that_was_imported_as_the_manual_says(tmp_path, opened):
    rows = [{"id": 1, "serialized_exp": samples.trinity_pickle(), "reward": 0.5}]
    (tmp_path / "old.db").write_bytes(samples.sqlite(experiences=rows))
    manual.run("trinity.md", "py", "import_data", folder=tmp_path)
    storage = StorageConfig(name="experiences", path=f"sqlite:///{tmp_path}/new.db")
    (experience,) = opened(DBWrapper(storage, BufferConfig())).read(1)
    assert (experience.tokens.tolist(), experience.reward) == ([5, 6, 7], 0.5)
