import logging
import pickle
import subprocess
import sys
import traceback

import pytest

import rollstore
from rollstore import ConfigError, StorageConfig
from rollstore._config.config import make_config
from rollstore_backends.queue import QueueBackend

FILES = {
    "yaml": "path: sqlite:///${FOLDER}/b.db\ncapacity: ${SIZE:-1e3}\nfields:\n  obs: float32[2]\n",
    "toml": 'path = "sqlite:///${FOLDER}/b.db"\ncapacity = 1000\n[fields]\nobs = "float32[2]"\n',
    "json": '{"path": "sqlite:///${FOLDER}/b.db", "capacity": 1000, "fields": {"obs": "float32[2]"}}',
}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("kind", FILES)
def test_config_file_opens_a_buffer(tmp_path, monkeypatch, kind, encoding):
    monkeypatch.setenv("FOLDER", str(tmp_path))
    file = tmp_path / f"config.{kind}"
    file.write_text(FILES[kind], encoding, newline="\r\n")
    with rollstore.open(rollstore.load_config(file), name="mine") as buffer:
        settings = buffer.stats()["settings"]
    assert (settings["capacity"], settings["fields"]) == (1000, {"obs": "float32[2]"})
    assert (tmp_path / "b.db").exists()


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("c.yaml", "path: ${NOT_SET_ANYWHERE}", "path needs the environment variable NOT_SET_ANYWHERE"),
        ("c.yaml", "capacity: 1\ncapacity: 2", "'capacity' is given twice"),
        ("c.yaml", "a: 1\npath: [redis://u:hunter2@h", "line 2"),
        ("c.yaml", "x: !!python/object/apply:os.getcwd []", "constructor"),
        ("c.yaml", "- 1", "expected a mapping"),
        ("c.toml", "", "expected a mapping"),
        ("c.toml", "capacity 3", "line 1"),
        ("c.json", "{", "line 1"),
        ("c.ini", "", "ends in"),
    ],
)
def test_bad_config_file_is_explained(tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(ConfigError, match=message) as caught:
        rollstore.load_config(tmp_path / name)
    assert name in str(caught.value) and "hunter2" not in str(caught.value)


@pytest.mark.parametrize(
    ("path", "storage_type"),
    [
        *(
            ("queue://", "queue"),
            ("a/b.db", "sqlite"),
            ("sqlite:///a.json", "sqlite"),
            ("a.duckdb", "duckdb"),
        ),
        *(("postgresql+psycopg://h/d", "postgresql"), ("rediss://h", "redis"), ("s3://b/a.JSONL", "jsonl")),
    ],
)
def test_storage_type_follows_from_the_path(path, storage_type):
    assert make_config(path, {}).storage_type == storage_type


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"capacty": 3}, "unknown setting 'capacty': did you mean 'capacity'"),
        ({"storage_type": "sqllite"}, "did you mean 'sqlite'"),
        ({"storage_type": "os:getcwd"}, "not a subclass"),
        ({"storage_type": "no.such:Backend"}, "No module named 'no'"),
        ({"on_full": "evcit"}, "did you mean 'evict'"),
        ({"options": {"synchronus": "full"}}, "did you mean 'synchronous'"),
        ({"capacity": 0}, "capacity cannot be 0"),
        ({"capacity": True}, "capacity cannot be True"),
        ({"capacity": 1.5}, "capacity cannot be 1.5"),
        ({"lease_seconds": float("nan")}, "lease_seconds"),
        ({"subscriptions": "train"}, "subscriptions"),
        ({"fields": {"obs": "flaot32[3]"}}, r"fields\['obs'\]"),
        ({"limits": {"dept": 3}}, "dept"),
        ({"shards": 2}, "needs wrap_in_ray"),
        ({"min_size": 3, "capacity": 2}, "min_size"),
        ({"path": "replay"}, "does not tell the storage"),
    ],
)
def test_bad_setting_is_named_and_creates_nothing(tmp_path, settings, message):
    with pytest.raises(ConfigError, match=message):
        rollstore.open(tmp_path / "b.db", **settings)
    assert not list(tmp_path.iterdir())


def test_stored_settings_are_inherited_compared_and_reconfigured(open_sqlite):
    first = open_sqlite(capacity=5, on_full="evict", fields={"x": "float32[ 2 ]"})
    first.write([{"n": n} for n in range(5)])
    second = open_sqlite(fields={"x": "f4[2]"})
    with pytest.raises(ConfigError, match="stored with capacity=5, but opened with capacity=6"):
        open_sqlite(capacity=6)
    second.reconfigure(capacity=2)
    assert len(first) == 2
    with pickle.loads(pickle.dumps(first)) as copy:
        copy.reconfigure(capacity=None)
    assert first.stats()["settings"]["capacity"] is None
    with pytest.raises(ConfigError, match="stored setting 'seed'"):
        first.reconfigure(seed=1)


def test_create_false_lists_the_buffers_that_exist(open_sqlite):
    open_sqlite(name="train"), open_sqlite(name="Train")
    with pytest.raises(ConfigError, match="the buffers there are 'Train', 'train'"):
        open_sqlite(create=False)


def test_each_memory_buffer_is_new_and_cannot_be_pickled():
    rollstore.open("queue://", name="a").write({"n": 0})
    assert len(rollstore.open(StorageConfig(storage_type="queue", name="a"))) == 0
    with pytest.raises(ConfigError, match="wrap_in_ray"):
        pickle.dumps(rollstore.open())


class Leaky(QueueBackend):
    sharing = "process"

    def __init__(self, path, name, *, create=True, password=None, fail=True):
        super().__init__(path, name)
        if fail:
            raise OSError(f"cannot reach {path} with p@ss/word or {password}")


def test_passwords_never_appear(caplog):
    caplog.set_level(logging.DEBUG)
    secrets = ["p%40ss/word", "p@ss/word", "hunter2", "swordfish"]
    url = f"leaky://me:{secrets[0]}@host/0?password={secrets[2]}"
    settings = {"path": url, "storage_type": f"{__name__}:Leaky", "options": {"password": secrets[3]}}
    with pytest.raises(rollstore.BackendError, match=r"cannot reach leaky://me:\*\*\*@host") as caught:
        rollstore.open(settings)
    shown = [*traceback.format_exception(caught.value), repr(StorageConfig(**settings))]
    shown += [repr(rollstore.open(settings, options={"fail": False})), caplog.text]
    assert not [secret for secret in secrets if secret in "".join(shown)]


def run_python(program):
    return subprocess.check_output([sys.executable, "-c", program], text=True).strip()


def test_import_loads_no_driver():
    heavy = {"sqlalchemy", "sqlite3", "ray", "torch", "redis", "duckdb", "psycopg", "fsspec", "typer", "yaml"}
    assert (
        run_python(f"import sys, rollstore; rollstore.open(); print({heavy} & set(sys.modules))") == "set()"
    )


@pytest.mark.parametrize(
    ("module", "arguments", "extra"),
    [
        ("redis", "'redis://127.0.0.1:9'", "redis"),
        ("psycopg", "'postgresql://127.0.0.1:9/a'", "postgresql"),
        ("ray", "wrap_in_ray=True", "ray"),
    ],
)
def test_missing_extra_gets_its_install_command(module, arguments, extra):
    program = f"import sys, rollstore\nsys.modules[{module!r}] = None\ntry: rollstore.open({arguments})\n"
    assert f'pip install "rollstore[{extra}]"' in run_python(
        program + "except rollstore.ConfigError as e: print(e)"
    )


def test_json_file_is_a_config_unless_it_is_a_buffer(tmp_path):
    config, data = tmp_path / "c.json", tmp_path / "data.json"
    config.write_text(text := f'{{"path": "sqlite:///{tmp_path}/b.db", "capacity": 5}}')
    with rollstore.open(config) as buffer:
        buffer.write({"n": 0})
        assert (buffer.stats()["settings"]["capacity"], len(buffer), config.read_text()) == (5, 1, text)
    with rollstore.open(data) as buffer:
        buffer.write({"path": "a field"})
    with rollstore.open(data) as buffer:
        assert buffer.take(1).records() == [{"path": "a field"}]


def test_sharded_buffer_does_not_open_empty_without_ray(open_sqlite):
    open_sqlite(name="replay [shard 1 of 2]")
    with pytest.raises(ConfigError, match="stored with shards=2"):
        open_sqlite(name="replay")
