"""Files as people save them give the same steps, or an error with the file, line and cause."""

import gzip
import json
import re

import numpy as np
import pytest

from rollstore_contrib.data import DataError
from tests.contrib.data import samples
from tests.contrib.data.samples import ROWS, assert_the_sample, jsonl, records, table

CSV = table()
WIDE = [
    {
        **{f"Obs_{n}": value for n, value in enumerate(row["obs"])},
        **{f"next obs[{n}]": value for n, value in reversed(list(enumerate(row["next_obs"])))},
        **{name.upper(): value for name, value in row.items() if "obs" not in name},
    }
    for row in ROWS
]


def printed(show):
    return table(cell=lambda value: show(value) if isinstance(value, list) else value)


def flags(true, false):
    return CSV.replace("true", true).replace("false", false)


SAME = {
    "bom.csv": "\ufeff" + CSV,
    "crlf.csv": CSV.replace("\n", "\r\n"),
    "cr.csv": CSV.replace("\n", "\r"),
    "utf-16.csv": CSV.encode("utf-16"),
    "utf-16-without-mark.csv": CSV.encode("utf-16-be"),
    "blank-rows.csv": "\n" + CSV.replace("\n", "\n\n,,,,,\n"),
    "title.csv": "Expert runs, second try\n\n" + CSV,
    "padded-title.csv": "Expert runs,,,,,\nSaved,2024,,,,\n" + CSV,
    "separator-hint.csv": "sep=;\n" + table(delimiter=";"),
    "appended.csv": table(ROWS[:2]) + "\ufeff" + table(ROWS[2:]),
    "trailing-delimiter.csv": CSV.replace("\n", ",\n"),
    "spaced.csv": table(delimiter=", "),
    "all-quoted.tsv": re.sub(r"(\w+)(?=[\t\n])", r'"\1"', table(delimiter="\t"), count=6),
    "components.csv": table(WIDE),
    "decimal-commas.csv": table(WIDE, ";").replace('"', "").replace(".", ","),
    "grouped-thousands.csv": table(WIDE, ";").replace(".", ",").replace("1500", "1.500"),
    "savetxt.txt": "# " + table(WIDE, " ").replace('"', "").replace("next obs", "next_obs"),
    "numpy-str.csv": printed(np.array),
    "numpy-wrapped.csv": printed(lambda value: str(np.array(value)).replace(" ", "\n ")),
    "numpy-repr.csv": printed(lambda value: repr(np.array(value, np.float32))),
    "numpy-scalars.csv": printed(lambda value: list(np.array(value))),
    "tensor.csv": printed(lambda value: f"tensor({value}, device='cuda:0')"),
    "tuples.csv": printed(tuple),
    "postgresql.csv": CSV.replace("[", "{").replace("]", "}"),
    "flags-python.csv": flags("True", "False"),
    "flags-digits.csv": flags("1", "0"),
    "flags-floats.csv": flags("1.0", "0.0"),
    "flags-words.csv": flags("Yes", ""),
    "bom.jsonl": "\ufeff" + jsonl(ROWS).replace("\n", "\r\n\r\n"),
    "utf-16.jsonl": jsonl(ROWS).encode("utf-16"),
    "numbers-as-text.jsonl": jsonl({name: str(value) for name, value in row.items()} for row in ROWS),
}


@pytest.mark.parametrize("name", SAME)
def test_a_messy_file_gives_what_a_clean_one_does(imported, saved, name):
    buffer, report = imported(saved(name, SAME[name]))
    assert_the_sample(buffer)
    assert set(records(buffer)[0]) == set(ROWS[0])
    assert report.warnings == []


BROKEN = {
    "short-row.csv": (CSV + '"[1, 2]",1\n', 7, "has 2 cells, but the header has 6"),
    "unquoted.csv": (CSV.replace('"[10.0, 0.125]"', "[10.0, 0.125]"), 5, "quote cells"),
    "open-quote.csv": (CSV + '"[1, 2', 7, "not closed"),
    "word.csv": (CSV.replace('"2.0"', "#DIV/0!"), 4, "reward: '#DIV/0!' is not a number"),
    "word-among-commas.csv": (SAME["decimal-commas.csv"].replace(";0,25;", ";x;"), 5, "'x' is not a number"),
    "no-reward.csv": (CSV.replace('"2.0"', ""), 4, "reward: there is no value"),
    "brackets.csv": (CSV.replace("-0.5", "(0.5)"), 3, "may be a negative number"),
    "flag.csv": (CSV.replace("true", "2", 1), 4, "neither true nor false"),
    "abridged.csv": (CSV.replace("[10.0, 0.125]", "[10. ... 0.125]"), 5, "which are lost"),
    "short-array.csv": (CSV.replace("[10.0, 0.125]", "[10.5]"), 5, r"shape \(1,\), but \(2,\)"),
    "hole-in-array.csv": (CSV.replace("[10.0, 0.125]", "[10.0,,0.125]"), 5, "empty element"),
    "no-value-in-array.jsonl": (jsonl(ROWS).replace("0.125", '"n/a"'), 4, "not a number or a regular array"),
    "thousands.csv": ("name;size\na;1,500\n", 2, "--decimal"),
    "two-marks.csv": ("name;size\na;1,5\nb;2.5\n", 3, "differ in their decimal mark"),
    "no-header.csv": ("1,2\n3,4\n", 1, "add a header"),
    "twice.csv": ("a,b,a\n1,2,3\n", 1, "two columns are named 'a'"),
    "two-candidates.csv": ("state,observation,action\n1,2,3\n", 2, "--map obs="),
    "gap-in-components.csv": ("obs_0,obs_2,action\n1,2,3\n", 2, "component 1 is missing"),
    "cut.jsonl": (jsonl(ROWS)[:-9], 5, "not JSON"),
    "list.jsonl": (jsonl([*ROWS, [1]]), 6, "must be an object"),
    "mixed-encodings.jsonl": ('{"a": "é"}\n'.encode() + '{"a": "é"}\n'.encode("cp1252"), 2, "--encoding"),
    "cut.json": ("[\n" + jsonl(ROWS[:1]), 2, "ends too early"),
    "uneven.json": (jsonl([samples.rllib_batch() | {"actions": [1]}]), 1, "differ in length"),
}


@pytest.mark.parametrize("name", BROKEN)
def test_an_error_names_the_file_the_line_and_the_cause(imported, saved, name):
    content, line, cause = BROKEN[name]
    with pytest.raises(DataError, match=rf"{name}, line {line}: .*{cause}"):
        imported(saved(name, content))


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("cut.jsonl.gz", gzip.compress(jsonl(ROWS * 50).encode())[:-30], "ended before"),
        ("cut.parquet", samples.parquet(samples.COLUMNS)[:-30], "magic bytes"),
        ("uneven.npz", samples.npz(obs=np.ones(7), actions=np.ones(5)), "obs has 7 rows, but actions has 5"),
        ("pointer.parquet", "version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        ("old.json", jsonl([samples.rllib_batch(pack=lambda _: "BCJNGGBAggMAAIBhYmMAAAAA")]), "not a pickle"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 16 else "",
)
def test_a_damaged_file_is_named(imported, saved, name, content, cause):
    with pytest.raises(DataError, match=f"{name}.*{cause}"):
        imported(saved(name, content))


def test_a_column_has_one_type_and_text_stays_text(imported, saved):
    text = ",id,n,x,text,chat\n0,007,1,1,None,\"[{'role': 'user'}]\"\n1,12,,2.5,\" two\r\nlines\",[]\n"
    assert records(imported(saved("t.csv", text))[0]) == [
        {"id": "007", "n": 1, "x": 1.0, "text": "None", "chat": [{"role": "user"}]},
        {"id": "12", "n": None, "x": 2.5, "text": " two\r\nlines", "chat": []},
    ]


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("x;y\n1,5;2,5\n3,5;4,5\n", [[1.5, 2.5], [3.5, 4.5]]),
        ("Sizes, in cm\nname;x\nu;1,5\nv;2,5\n", [["u", 1.5], ["v", 2.5]]),
        ("prompt\nif a | b, then\nthird\n", [["if a | b, then"], ["third"]]),
        ("size, cm;name\n1,5;u\n2;v\n3;w\n", [[1.5, "u"], [2, "v"], [3, "w"]]),
        ("prompt\nfirst; second\nthird\n", [["first; second"], ["third"]]),
    ],
)
def test_the_delimiter_is_found_without_usual_names(imported, saved, text, values):
    assert [list(record.values()) for record in records(imported(saved("t.csv", text))[0])] == values


@pytest.mark.parametrize(("decimal", "size"), [(",", 1.5), (".", 1500)])
def test_the_user_settles_an_ambiguous_number(imported, saved, decimal, size):
    buffer, _ = imported(saved("t.csv", "name;size\na;1,500\n"), decimal=decimal)
    assert records(buffer) == [{"name": "a", "size": size}]


@pytest.mark.parametrize(
    ("content", "values", "warning"),
    [
        ("name,x\nJürgen,1\n".encode("cp1252"), [["Jürgen", 1]], "Windows-1252"),
        ("name,x\na,1\nb,2\nTotal,3\n", [["a", 1], ["b", 2]], "line 4 was skipped"),
        ("name,x\na,1\nb,2\nc,?\n", [["a", 1], ["b", 2], ["c", "?"]], "line 4 has '?'"),
        ("name,x\n", [], "no records"),
    ],
)
def test_a_guess_comes_with_a_warning(imported, saved, caplog, content, values, warning):
    buffer, report = imported(saved("t.csv", content))
    assert [list(record.values()) for record in records(buffer)] == values
    assert warning in report.warnings[0] and warning in caplog.text


def test_another_encoding_can_be_named(imported, saved):
    buffer, _ = imported(saved("t.csv", "name,x\n東京,1\n".encode("shift_jis")), encoding="shift_jis")
    assert records(buffer) == [{"name": "東京", "x": 1}]


def test_the_only_letter_that_tells_the_encoding_may_come_last(imported, saved):
    for encoding in ("utf-8", "cp1252"):
        buffer, _ = imported(
            saved("t.csv", ("x,name\n" + f"1,{'a' * 999}\n" * 99 + "2,José").encode(encoding))
        )
        assert records(buffer)[-1] == {"x": 2, "name": "José"}


@pytest.mark.parametrize("between", ["", " ", "\n", "\n\x1e", "\n\ufeff"])
@pytest.mark.parametrize("value", [{"n": 1}, [{"n": 1}]])
def test_printed_json_values_may_follow_each_other(imported, saved, between, value):
    text = between.join([json.dumps(value, indent=1)] * 3)
    assert records(imported(saved("t.json", text))[0]) == [{"n": 1}] * 3


def test_a_json_array_may_hold_all_that_python_writes(imported, saved):
    rows = [{"x": -np.inf, "id": 2**63 + 1, "text": "} {"}, {"x": np.nan, "id": 0.1 + 0.2, "text": "NaN"}]
    np.testing.assert_equal(records(imported(saved("t.json", json.dumps(rows)))[0]), rows)


LARGE = ",obs,action,reward,done,run\n" + "".join(
    f"{n},{n}.25,{n % 3},0,{n % 7 == 6},r{n // 7}\n" for n in range(300)
)


@pytest.mark.parametrize(
    ("last", "fast"),
    [
        ("", True),
        ("300,1e-3,1,0.5,False,r\n\n", True),
        ('300,1.5,"1,200",0,False,r\n', False),
        ("300,1.5,1,0,yes,r\n", False),
        ("300,1.5,1,0,False,\n", False),
        (",,,,,\n", False),
        ("Total,3.5,1,0,,\n", False),
        ("7,1.5,1,0,False,r\n", False),
        (",obs,action,reward,done,run\n", False),
    ],
)
def test_a_large_table_of_numbers_gives_the_same_with_and_without_arrow(
    imported, saved, monkeypatch, last, fast
):
    from rollstore_contrib.data._formats import csv, csv_numbers

    path, taken = saved("t.csv", "Runs\n\n" + LARGE + last), []
    monkeypatch.setattr(csv_numbers, "_BLOCK_BYTES", 1000)
    monkeypatch.setattr(
        csv, "read_numbers", lambda *given: taken.append(csv_numbers.read_numbers(*given)) or taken[0]
    )
    with_arrow = records(imported(path)[0])
    monkeypatch.setattr(csv, "read_numbers", lambda *_: False)
    assert (repr(with_arrow), taken) == (repr(records(imported(path)[0])), [fast])
    assert with_arrow[299]["obs"] == 299.25


def test_a_large_table_without_steps_has_pythons_numbers(imported, saved):
    buffer, _ = imported(saved("t.csv", "n,x\n" + "1,2\n" * 300 + "1,2.5\n"))
    assert repr(records(buffer)[0]) == "{'n': 1, 'x': 2.0}"
