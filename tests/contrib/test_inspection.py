import html
import json
import os
import re
import shutil
import subprocess
from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from typer.testing import CliRunner

import rollstore
from rollstore._cli import build_app
from rollstore_contrib.inspection import _commands, _plots
from rollstore_contrib.inspection._distribution import Distribution

HOSTILE = "</title></dd><script>document.title='owned'</script><img src=x onerror=alert(1)>$name &amp;"


def run(*arguments):
    return CliRunner().invoke(build_app(), list(map(str, arguments)), catch_exceptions=False).stdout


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setattr(_commands, "_BATCH_RECORDS", 2)  # so that small buffers span batches
    return tmp_path / "buffer.db"


@pytest.fixture
def query(path):
    return lambda sql: json.loads(run("query", path, sql, "--json"), parse_constant=pytest.fail)


@pytest.fixture
def report(path):
    def page(*arguments):
        run("report", path, "-o", path.with_suffix(".html"), *arguments)
        return path.with_suffix(".html").read_text()

    return page


def test_query_and_report_see_only_the_stored_records_on_every_storage(shared_storage, opened, tmp_path):
    buffer = opened(rollstore.open(shared_storage))
    buffer.write([{"reward": reward} for reward in range(10)])
    buffer.take(4)
    before, config = buffer.stats(), tmp_path / "config.json"
    config.write_text(json.dumps(shared_storage))
    answer = run("query", config, "SELECT count(*) AS n, sum(reward) AS total FROM records", "--json")
    assert json.loads(answer) == [{"n": 6, "total": 4 + 5 + 6 + 7 + 8 + 9}]
    run("report", config, "-o", tmp_path / "page.html")
    assert "6 values; mean 6.5, from 4 to 9" in (tmp_path / "page.html").read_text()
    assert buffer.stats() == before


def test_query_has_metadata_arrays_and_nested_fields(open_sqlite, query):
    buffer = open_sqlite()
    buffer.write({"obs": {"xy": np.array([1, 2], np.float32)}}, priority=3, version=4, group=5)
    buffer.write({"obs": {"xy": np.array([6, np.nan], np.float32)}})
    assert query("SELECT _id, _priority, _version, _group, obs.xy[2] AS y FROM records") == [
        {"_id": 0, "_priority": 3, "_version": 4, "_group": "5", "y": 2},
        {"_id": 1, "_priority": 3, "_version": None, "_group": None, "y": "NaN"},
    ]


@pytest.mark.parametrize(
    ("stored", "expected"),
    [
        ([1, 2, 0.5, True, None, None], [1, 2, 0.5, 1, None, None]),
        ([None, None, 1, 2, True, False], [None, None, 1, 2, 1, 0]),
        ([None, None, "a", None], [None, None, "a", None]),
        ([np.arange(2), np.arange(2), np.arange(1), np.arange(3)], [[0, 1], [0, 1], [0], [0, 1, 2]]),
        ([[], [], ["a"], []], [[], [], ["a"], []]),
        ([{"a": 1}] * 2 + [{"b": "x"}], [{"a": 1, "b": None}] * 2 + [{"a": None, "b": "x"}]),
        ([1, "a", 2, 3, [4], [5]], ["1", "a", "2", "3", "[4]", "[5]"]),
        ([2**53 + 1, 2**53 + 3], [2**53 + 1, 2**53 + 3]),
        ([{}, {}, 1j, 2**70], ["{}", "{}", "1j", str(2**70)]),
    ],
)
def test_query_joins_records_that_differ(open_sqlite, query, stored, expected):
    open_sqlite().write([{"x": value} for value in stored] + [{}])
    assert [row["x"] for row in query("SELECT x FROM records ORDER BY _id")] == [*expected, None]


def test_query_keeps_fields_apart_whose_names_sql_would_confuse(open_sqlite, query):
    open_sqlite().write([{"a": 1, "_id": 2, 'it\'s "x"': 3}] * 2 + [{"A": 4}])
    rows = query('SELECT a, A_1, _id, _id_1, "it\'s ""x""" FROM records WHERE _id > 0 ORDER BY _id')
    assert [list(row.values()) for row in rows] == [[1, None, 1, 2, 3], [None, 4, 2, None, None]]


def test_an_empty_buffer_can_be_queried_and_reported(open_sqlite, query, report):
    open_sqlite()
    assert query("SELECT _id FROM records") == []
    assert "holds no records" in report()


def test_query_prints_no_stored_escape_sequence(open_sqlite, path, query):
    text = "[red]a\x1b[2J\x9b"
    open_sqlite().write({"text": text})
    shown = run("query", path, "FROM records")
    assert "[red]a" in shown
    assert query("SELECT text FROM records") == [{"text": text}]
    with pytest.raises(rollstore.ConfigError, match="Could not convert") as failure:
        query("SELECT text::INT FROM records")
    assert not {"\x1b", "\x9b"} & set(
        shown + str(failure.value) + run("query", path, "FROM records", "--json")
    )


@pytest.mark.parametrize("sql", ["", "SELEKT 1", "SELECT absent FROM records", "DELETE FROM records"])
def test_bad_sql_is_an_error_and_changes_nothing(open_sqlite, query, sql):
    buffer = open_sqlite()
    buffer.write({"x": 1})
    with pytest.raises(rollstore.ConfigError, match="records"):
        query(sql)
    assert len(buffer) == 1


def test_query_installs_no_extension(open_sqlite, query):
    open_sqlite()
    assert query("SELECT current_setting('autoinstall_known_extensions') AS installs") == [
        {"installs": False}
    ]


def test_neither_command_creates_a_buffer(query, report, tmp_path):
    for command in (report, lambda: query("FROM records")):
        with pytest.raises(rollstore.ConfigError):
            command()
    assert not list(tmp_path.iterdir())


def test_report_cannot_overwrite_the_buffer(open_sqlite, path):
    open_sqlite()
    with pytest.raises(rollstore.ConfigError, match=r"\.html"):
        run("report", path, "-o", path)


def test_report_plots_rewards_lengths_versions_and_priorities(open_sqlite, report):
    buffer = open_sqlite()
    for step, episode in enumerate("ababac"):
        record = {"reward": step, "tokens": np.arange(step), "terminated": step == 3, "truncated": step == 4}
        buffer.write(record, episode=episode, version=step // 4, priority=2)
    buffer.write([{"reward": np.nan}, {"reward": None}], priority=9)
    page = report("--sample", 3)
    captions = dict(re.findall("<figcaption><b>(.*?)</b>(.*?)<", page))
    assert captions["Reward"] == "6 values; mean 2.5, from 0 to 5; 1 NaN or infinite"
    assert captions["Episode return"] == "2 values; mean 5, from 4 to 6"
    assert captions["Episode length"] == "2 values; mean 2.5, from 2 to 3"
    assert captions["Length of tokens"] == "6 values; mean 2.5, from 0 to 5"
    assert re.findall("<title>(.*?)<", page)[-4:] == ["0: 4", "1: 2", "2: 6", "9: 2"]  # versions, priorities
    assert re.findall(r"id <b>(\d+)", page) == ["0", "4", "7"]
    assert "<td>tokens<td>int64[*]<td>0 to 5<td>6" in page


@pytest.mark.filterwarnings("error")
def test_report_takes_rewards_of_any_size_and_shape(open_sqlite, report):
    rewards = [1.7e308, -1.7e308, 1.7e308, np.inf, 10**400, np.zeros(0), np.ones((2, 2)), "high"]
    open_sqlite().write([{"reward": reward, "terminated": True} for reward in rewards], episode=0)
    assert re.search(r"Reward</b>5 values; .*, from -1.7e\+308 to 1.7e\+308; 1 NaN or infinite", report())


@settings(deadline=None, derandomize=True)
@given(st.lists(st.floats(-1e300, 1e300), min_size=1, max_size=6), st.integers(0, 700))
def test_a_histogram_counts_each_value_in_its_bin_however_the_range_grows(scales, count):
    distribution, rng = Distribution(), np.random.default_rng(0)
    parts = [np.append(rng.random(count), 1) * scale for scale in scales]
    for part in parts:
        distribution.add(part)
    edges, counts, width = distribution.histogram(48)
    expected = Counter(np.concatenate(parts) // width * width)
    assert dict(zip(edges, counts, strict=True)) == expected
    assert len(edges) <= 50
    assert "nan" not in _plots.histogram("values", distribution)


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")
def test_in_a_browser_stored_text_stays_text_and_the_filter_works(open_sqlite, report, tmp_path):
    records = [{HOSTILE: HOSTILE * n, "reward": HOSTILE} for n in (1, 2)] + [{"word": "Needle"}]
    open_sqlite(name=HOSTILE).write(records, group=HOSTILE)
    report("--name", HOSTILE)
    (tmp_path / "driver.html").write_text(
        """<iframe src="buffer.html" onload="
        const page = this.contentDocument, box = page.querySelector('input');
        box.value = 'needle';
        box.dispatchEvent(new Event('input'));
        const texts = (selector) => [...page.querySelectorAll(selector)].map((node) => node.textContent);
        document.body.textContent = JSON.stringify({
          title: page.title, active: texts('script, img, link').length, first: texts('dt, dd').slice(0, 2),
          visible: texts('details:not([hidden]) dd'),
          fetched: this.contentWindow.performance.getEntriesByType('resource'),
        })"></iframe>"""
    )
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking"
    flags += " --disable-component-update --disable-sync --allow-file-access-from-files --dump-dom"
    flags += " --no-sandbox" * (os.geteuid() == 0)
    command = [
        "chromium",
        *flags.split(),
        f"--user-data-dir={tmp_path}/profile",
        f"file://{tmp_path}/driver.html",
    ]
    dom = subprocess.run(command, capture_output=True, text=True, timeout=120).stdout
    assert json.loads(html.unescape(re.search("<body>(.*)</body>", dom, re.DOTALL)[1])) == {
        "title": f"{HOSTILE} · Rollstore report",
        "active": 1,
        "first": [HOSTILE, HOSTILE],
        "visible": ["Needle"],
        "fetched": [],
    }
