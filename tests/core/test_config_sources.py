"""Settings as they come from Hydra, OmegaConf, environment variables and files with slips."""

import asyncio
import dataclasses
import enum
import functools
import json
import pickle

import hydra
import pytest
from omegaconf import OmegaConf

import rollstore
from rollstore import ConfigError, StorageConfig
from rollstore._config.config import make_config
from rollstore.testing import check
from rollstore_backends.queue import QueueBackend
from tests.support.helpers import numbered, numbers

HYDRA_CONFIG = """
run: {folder: '${oc.env:FOLDER}', roles: [scorer, trainer]}
buffer:
  path: ${run.folder}/b.db
  name: ???
  subscriptions: ${run.roles}
  wait_for: {trainer: [reward]}
  fields: {obs: 'float32[2]'}
  limits: {record_bytes: 1KiB}
  options: {lock_timeout: '${oc.env:WAIT}'}
  hooks:
    - {class: 'rollstore_contrib.hooks:RewardThreshold', args: {minimum: '${oc.env:WAIT}'}}
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """The empty working directory. Config files go beside it."""
    (tmp_path / "run").mkdir()
    monkeypatch.chdir(tmp_path / "run")
    monkeypatch.setenv("FOLDER", str(tmp_path / "run"))
    monkeypatch.setenv("WAIT", "5")
    return tmp_path / "run"


def composed(folder, *overrides):
    (folder.parent / "train.yaml").write_text(HYDRA_CONFIG)
    with hydra.initialize_config_dir(str(folder.parent), version_base=None):
        return hydra.compose("train", list(overrides))


@pytest.mark.parametrize(
    "opener",
    [
        rollstore.open,
        lambda node: rollstore.open(**node),
        lambda node: rollstore.open(StorageConfig(**node)),
        lambda node: hydra.utils.instantiate({"_target_": "rollstore.open", **node}),
    ],
    ids=["target", "keywords", "StorageConfig", "instantiate"],
)
def test_a_hydra_config_opens_as_it_is(opener, folder, opened):
    buffer = opened(opener(composed(folder, "buffer.name=online", "+buffer.max_bytes=4GB").buffer))
    settings = buffer.stats()["settings"]
    assert (buffer.name, settings["max_bytes"]) == ("online", 4 * 10**9)
    assert list(settings["subscriptions"]) == ["scorer", "trainer"]
    buffer.write([{"reward": 4.0}, {"reward": 6.0}])
    with pytest.raises(rollstore.RecordError, match="record_bytes"):
        buffer.write({"reward": 6.0, "text": "x" * 1025})
    assert b"omegaconf" not in pickle.dumps(buffer)  # a worker need not have it
    assert buffer.take(2, subscription="trainer", partial=True, timeout=0)["reward"].tolist() == [6.0]
    assert (folder / "b.db").exists()


@pytest.mark.parametrize(
    ("overrides", "complaint"),
    [
        ([], "buffer.name cannot be resolved: Missing mandatory value"),
        (["buffer.name=a", "buffer.fields.obs=???"], "buffer.fields.obs cannot be resolved"),
        (["buffer.name=${run.nmae}"], "buffer.name cannot be resolved.*run.nmae"),
        (["buffer.name=${oc.env:NOT_SET_ANYWHERE}"], "NOT_SET_ANYWHERE"),
    ],
)
def test_what_omegaconf_cannot_resolve_creates_nothing(overrides, complaint, folder):
    with pytest.raises(ConfigError, match=complaint):
        rollstore.open(composed(folder, *overrides).buffer)
    assert not list(folder.iterdir())


def test_a_keyword_fills_a_missing_value(folder, opened):
    assert opened(rollstore.open(composed(folder).buffer, name="given")).name == "given"


def test_a_structured_config_with_an_enum_opens():
    @dataclasses.dataclass
    class Replay:
        on_full: enum.Enum("OnFull", ["BLOCK", "EVICT"])
        capacity: int = 2
        max_bytes: int | None = None

    node = OmegaConf.merge(OmegaConf.structured(Replay), {"on_full": "EVICT"})
    assert rollstore.open(node).stats()["settings"]["on_full"] == "evict"


def test_reconfigure_and_reads_take_omegaconf_objects():
    node = OmegaConf.create(
        {
            "change": {"indexed": ["n"]},
            "read": {"fields": ["n"], "where": {"n": [1, 3]}},
            "range": {"n": {">": 1}},
            "strategy": {"class": "sorted", "args": {"field": "n", "descending": True}},
        }
    )
    buffer = rollstore.open()
    buffer.reconfigure(**node.change)
    buffer.write(numbered(0, 1, 2, 3))
    assert numbers(buffer.sample(2, where=node.range, strategy=node.strategy)) == [3, 2]
    assert numbers(buffer.take(2, timeout=0, **node.read)) == [1, 3]


@pytest.mark.parametrize(
    "line",
    ["path: ${oc.env:WAIT}.db", "path: ${run.folder}.db", "path: ${WAIT.db", "path: ${UNSET:-${WAIT}}.db"],
)
def test_a_file_with_an_unknown_kind_of_variable_creates_nothing(line, folder):
    (folder.parent / "c.yaml").write_text(line)
    with pytest.raises(ConfigError, match=r"c\.yaml: path has a \$\{...\} that is neither"):
        rollstore.open(folder.parent / "c.yaml")
    assert not list(folder.iterdir())


@pytest.mark.parametrize(
    "settings",
    [
        {"target": "${FOLDER}/b.db"},
        {"target": {"path": "b.db", "name": "${run.name}"}},
        {"target": "b.db", "subscriptions": ["${ROLE}"]},
        {"target": "redis://:${hunter2}@127.0.0.1:1"},
    ],
)
def test_a_variable_outside_a_file_creates_nothing(settings, folder):
    with pytest.raises(ConfigError, match="has an unresolved") as raised:
        rollstore.open(**settings)
    assert not list(folder.iterdir()) and "hunter2" not in str(raised.value)


def test_text_that_only_looks_like_a_variable_can_be_given(folder, opened):
    (folder / "c.yaml").write_text("path: $${a}.db\nname: $${b}")
    for target in [
        "c.yaml",
        rollstore.load_config("c.yaml"),
        OmegaConf.create({"path": r"\${a}.db", "name": r"\${b}"}),
        StorageConfig(path="${a}.db", name="${b}"),
    ]:
        opened(rollstore.open(target)).write(numbered(0))
    assert len(opened(rollstore.open("${a}.db", name="${b}", create=False))) == 4


class Tunable(QueueBackend):
    def __init__(
        self, path, name, *, create=True, wait=1, sync: bool = True, key: str = "", page_bytes=0, more=None
    ):
        super().__init__(path, name)
        Tunable.got = (wait, sync, key, page_bytes, more)


def test_variables_in_options_get_the_types_of_the_backends_parameters(folder):
    options = "{wait: '${WAIT}.5', sync: '${UNSET:-off}', key: '${WAIT}', page_bytes: 4KiB, more: '${WAIT}'}"
    (folder / "c.yaml").write_text(f"storage_type: {__name__}:Tunable\noptions: {options}")
    rollstore.open("c.yaml").close()
    assert Tunable.got == (5.5, False, "5", 4096, "5")
    with pytest.raises(ConfigError, match=r"lock_timeout must be .* got 'soon'"):
        rollstore.open("b.db", options={"lock_timeout": "soon"})
    assert check({"path": "b.db", "options": {"lock_timeout": "5"}}, only="positions").passed


@pytest.mark.parametrize(
    ("text", "count"),
    [
        ("4GB", 4_000_000_000),
        ("4 gib", 4 << 30),
        ("512Mi", 512 << 20),
        ("4.35kB", 4350),
        ("100B", 100),
        ("1_000", 1000),
        ("1e3", 1000),
    ],
)
def test_sizes_have_units(text, count):
    config = StorageConfig(max_bytes=text, cache_bytes=text, limits={"record_bytes": text})
    assert (config.max_bytes, config.cache_bytes, config.limits["record_bytes"]) == (count,) * 3


@pytest.mark.parametrize(
    ("name", "text"),
    [
        *(("max_bytes", text) for text in ["4G", "4XB", "1,5GB", "-1GB", "0GB", "GB", "4i"]),
        ("capacity", "4GB"),
    ],
)
def test_an_unclear_size_is_refused(name, text):
    with pytest.raises(ConfigError, match=f"{name} cannot be"):
        StorageConfig(**{name: text})


def test_choices_take_any_letter_case(folder, opened):
    choices = {"storage_type": "SQLite", "on_full": "EVICT", "evict": "Lowest_Priority", "compress": "LZ4"}
    config = make_config("b", choices)
    assert {name: getattr(config, name) for name in choices} == {k: v.lower() for k, v in choices.items()}
    buffer = opened(rollstore.open(config))
    buffer.write(numbered(0, 1))
    assert numbers(buffer.take(1, strategy="LIFO")) == [1]
    buffer.reconfigure(on_full="Error", compress="None")
    assert [buffer.stats()["settings"][name] for name in ("on_full", "compress")] == ["error", None]


@pytest.mark.parametrize(
    "text",
    [
        '{"path": "b.db", "capacity": 10,}',
        "{'path': 'b.db'}",
        '{\n  // the buffer\n  "path": "b.db"\n}',
        '{\n  "path": "b.db"\n  "capacity": 10\n}',
        '{"path": "b.db"}\n}',
        '{"path": "b.db", "capa',
        '{\n  "pth": "b.db",\n  "capacity": 10\n}',
    ],
)
def test_a_broken_json_config_is_not_taken_for_a_buffer(text, folder):
    (folder / "c.json").write_text(text)
    with pytest.raises(ConfigError, match=r"c\.json: .*line \d|did you mean 'path'"):
        rollstore.open("c.json")
    assert [(file.name, file.read_text()) for file in folder.iterdir()] == [("c.json", text)]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("c.yaml", "path:\u00a0b.db\nname: a"),
        ("c.toml", 'path =\u00a0"b.db"'),
        ("c.json", '{"path":\u00a0"b.db"}'),
    ],
)
def test_a_pasted_invisible_character_is_named(name, text, folder):
    (folder / name).write_text(text, "utf-8")
    with pytest.raises(ConfigError, match="Line 1 has an invisible no-break space"):
        rollstore.open(name)


def test_json_settings_need_no_path_and_json_records_may_have_one(folder, opened):
    (folder / "c.json").write_text('{"capacity": 10}')
    assert opened(rollstore.open("c.json")).stats()["settings"]["capacity"] == 10
    for name, records in [("two.json", [{"path": "a"}, {"path": "b"}]), ("one.json", [{"name": "a"}])]:
        (folder / name).write_text("".join(json.dumps(record) + "\n" for record in records))
        assert next(opened(rollstore.open(name)).scan(9)).records() == records


def test_none_for_a_path_is_warned_of(folder, caplog):
    async def open_none():
        await (await rollstore.open_async(None)).close()

    for quiet in [(), ("queue://",), (StorageConfig(),), ({"capacity": 1},)]:
        rollstore.open(*quiet).close()
    rollstore.open(None, path="b.db").close()
    rollstore.open(None, storage_type="queue").close()
    assert caplog.messages == []
    rollstore.open(None).close()
    rollstore.open({"path": None}).close()
    rollstore.open(path=None).close()
    asyncio.run(open_none())
    assert ["no other handle sees it" in message for message in caplog.messages] == [True] * 4


def test_a_hook_gets_the_very_list_that_is_among_its_arguments():
    @dataclasses.dataclass(eq=False)
    class Collects:
        into: list

        def rollstore_after_write(self, batch):
            self.into += numbers(batch)

    seen = []
    rollstore.open(hooks=[{"class": Collects, "args": {"into": seen}}]).write(numbered(7))
    assert seen == [7]


class Awaits:
    async def rollstore_after_write(self, batch):
        pass


class Yields:
    def rollstore_after_read(self, batch):
        yield


class HidesAsync:
    @functools.wraps(Awaits.rollstore_after_write)
    def rollstore_after_write(self, batch):
        return Awaits.rollstore_after_write(self, batch)


@pytest.mark.parametrize(("hook", "complaint"), [(Awaits, "is async"), (Yields, "has a yield")])
def test_a_hook_that_would_never_run_is_refused(hook, complaint, folder):
    with pytest.raises(ConfigError, match=complaint):
        rollstore.open("b.db", hooks=[hook()])
    assert not list(folder.iterdir())


def test_an_async_hook_behind_a_decorator_is_reported(caplog):
    rollstore.open(hooks=[HidesAsync()]).write(numbered(0))
    assert "rollstore_after_write is async" in caplog.text
