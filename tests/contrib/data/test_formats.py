"""Every kind of source gives the same five steps."""

import bz2
import gzip
import io
import json
import lzma
import pickle
import zipfile

import fsspec
import h5py
import numpy as np
import pyarrow as pa
import pyarrow.dataset
import pyarrow.feather
import pytest
import sqlalchemy as sa

import rollstore
from rollstore_contrib.data import DataError, import_data
from tests.contrib.data import samples
from tests.contrib.data.samples import COLUMNS, PARTS, ROWS, assert_the_sample, hdf5, jsonl, records


def zipped(members):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return file.getvalue()


def npy(values):
    file = io.BytesIO()
    np.save(file, values)
    return file.getvalue()


def feather(columns):
    file = io.BytesIO()
    pyarrow.feather.write_feather(pa.table(columns), file)
    return file.getvalue()


def episode(part):
    return {
        "observations": [samples.OBS[part][0], *samples.NEXT_OBS[part]],
        "actions": samples.ACTIONS[part],
        "rewards": samples.REWARDS[part],
        "terminations": samples.TERMINATED[part],
        "truncations": samples.TRUNCATED[part],
    }


D4RL_NAMES = ["observations", "actions", "rewards", "next_observations", "terminals", "timeouts"]
D4RL = dict(zip(D4RL_NAMES, COLUMNS.values(), strict=True))
MINARI = {
    f"episode_{n}/{k}": v for n, part in zip((2, 10), PARTS, strict=True) for k, v in episode(part).items()
}
PACKED_CELLS = {
    name: [samples.packed(np.array(row)) for row in COLUMNS[name]] for name in ("obs", "next_obs")
}
FILES = {
    "lines.jsonl": jsonl(ROWS),
    "array.json": json.dumps(ROWS),
    "indented.json": json.dumps(ROWS, indent=2),
    "printed.json": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "wrapped.json": json.dumps({"env": "x", "data": ROWS}, indent=1),
    "columns.json": json.dumps(COLUMNS),
    "pandas.json": json.dumps({name: dict(enumerate(values)) for name, values in COLUMNS.items()}),
    "split.json": json.dumps({"columns": list(COLUMNS), "data": [list(row.values()) for row in ROWS]}),
    "episodes.jsonl": jsonl(map(episode, PARTS)),
    "table.csv": samples.table(),
    "table.tsv": samples.table(delimiter="\t"),
    "no-suffix-json": jsonl(ROWS),
    "no-suffix-csv": samples.table(),
    "no-suffix-parquet": samples.parquet(COLUMNS),
    "rows.parquet": samples.parquet(COLUMNS),
    "episodes.parquet": samples.parquet(pa.Table.from_pylist(list(map(episode, PARTS)))),
    "rows.feather": feather(COLUMNS),
    "arrays.npz": samples.npz(**COLUMNS, seed=3),
    "compressed.npz": samples.npz(np.savez_compressed, **D4RL),
    "fortran.npz": samples.npz(**{name: np.asfortranarray(values) for name, values in COLUMNS.items()}),
    "d4rl.hdf5": hdf5(D4RL | {"infos/qpos": np.ones((5, 2)), "metadata/weights": np.ones((5, 9))}),
    "minari.hdf5": hdf5(MINARI),
    "text.db": samples.sqlite(steps=samples.as_text(ROWS)),
    "npy-blobs.db": samples.sqlite(steps=samples.as_text(ROWS, npy)),
    "pickle-blobs.db": samples.sqlite(steps=samples.as_text(ROWS, lambda v: pickle.dumps(np.array(v)))),
    "rllib-lists.json": jsonl([samples.rllib_batch(slice(0, 2)), samples.rllib_batch(slice(2, 5))]),
    "rllib-packed.json": jsonl([samples.rllib_batch(pack=samples.packed)]),
    "rllib-packed-old.json": jsonl([samples.rllib_batch(pack=lambda array: samples.packed(array, 2))]),
    "rllib-agents.json": jsonl(
        [
            {
                "type": "MultiAgentBatch",
                "policy_batches": {f"p{p.start}": samples.rllib_batch(p) for p in PARTS},
            }
        ]
    ),
    "rllib-cells.parquet": samples.parquet(COLUMNS | PACKED_CELLS),
    "rllib-episodes.parquet": samples.parquet({"item": [samples.rllib_episode(p, 2) for p in PARTS]}),
    "lines.jsonl.gz": gzip.compress(jsonl(ROWS).encode()),
    "table.csv.bz2": bz2.compress(samples.table().encode()),
    "rows.parquet.xz": lzma.compress(samples.parquet(COLUMNS)),
    "text.db.gz": gzip.compress(samples.sqlite(steps=samples.as_text(ROWS))),
    "parts.zip": zipped(
        {"d/10.csv": samples.table(ROWS[2:]), "d/9.jsonl": jsonl(ROWS[:2]), "__MACOSX/d/._9.jsonl": "\0"}
    ),
    "minari.zip": zipped({"data/main_data.hdf5": hdf5(MINARI), "data/metadata.json": '{"total_steps": 5}'}),
}


@pytest.mark.parametrize("name", FILES)
def test_a_file_gives_the_sample(imported, saved, name):
    buffer, report = imported(saved(name, FILES[name]))
    assert_the_sample(buffer)
    assert (report.records, report.episodes, report.terminated, report.truncated) == (5, 2, 1, 1)
    assert report.warnings == []


@pytest.mark.parametrize("pattern", ["", "part-*.parquet"])
def test_episodes_span_the_shards_of_a_folder_or_glob(imported, saved, tmp_path, pattern):
    saved("shards/_SUCCESS", "")
    for number, row in enumerate(ROWS):
        saved(f"shards/part-{4 * number}.parquet", samples.parquet(pa.Table.from_pylist([row])))
    assert_the_sample(imported(tmp_path / "shards" / pattern)[0])


@pytest.mark.parametrize("name", ["lines.jsonl.gz", "rows.parquet", "minari.hdf5", "text.db", "arrays.npz"])
def test_a_file_may_be_on_any_file_system(imported, tmp_path, name):
    url = f"memory://{tmp_path.name}/{name}"
    with fsspec.open(url, "wb") as file:
        file.write(FILES[name])
    assert_the_sample(imported(url)[0])


IN_MEMORY = {
    "records": lambda: iter(ROWS),
    "columns": lambda: {name: np.array(values) for name, values in D4RL.items()},
    "batch": lambda: rollstore.Batch.from_records(ROWS),
    "arrow": lambda: pa.table(COLUMNS),
    "arrow reader": lambda: pa.table(COLUMNS).to_reader(2),
    "arrow data set": lambda: pyarrow.dataset.dataset(pa.table(COLUMNS)),
    "pandas": lambda: pytest.importorskip("pandas").DataFrame(ROWS),
    "hugging face": lambda: pytest.importorskip("datasets").Dataset.from_list(ROWS),
    "hugging face stream": lambda: (
        pytest.importorskip("datasets").Dataset.from_list(ROWS).to_iterable_dataset()
    ),
}


@pytest.mark.parametrize("kind", IN_MEMORY)
def test_data_in_memory_gives_the_sample(imported, kind):
    assert_the_sample(imported(IN_MEMORY[kind]())[0])


@pytest.mark.parametrize("metadata", [b"[2, 3]", pickle.dumps((2, 3))])
def test_a_tensor_column_of_ray_gets_its_shape(imported, saved, metadata):
    marks = {b"ARROW:extension:name": b"ray.data.arrow_tensor_test", b"ARROW:extension:metadata": metadata}
    schema = pa.schema([pa.field("image", pa.large_list(pa.uint8()), metadata=marks)])
    buffer, _ = imported(saved("t.parquet", samples.parquet(pa.table([[list(range(6))]], schema=schema))))
    assert records(buffer)[0]["image"].tolist() == [[0, 1, 2], [3, 4, 5]]


def test_a_single_line_is_a_record_and_not_a_wrapping(imported, saved):
    record = {"question": "why", "steps": [{"text": "because"}]}
    assert records(imported(saved("one.jsonl", jsonl([record])))[0]) == [record]


def test_arrays_longer_than_a_block_stay_aligned(imported, saved):
    count = 9000
    steps = np.arange(count)
    content = samples.npz(obs=np.arange(count + 1.0)[:, None], actions=steps, rewards=steps)
    buffer, report = imported(saved("long.npz", content))
    (batch,) = buffer.scan(count)
    assert (batch["obs"][:, 0] == steps).all() and (batch["next_obs"][:, 0] == steps + 1).all()
    assert report.episodes == 1


def test_a_json_array_longer_than_a_piece_names_the_right_line(imported, saved):
    rows = [{"n": n, "text": "é]," * (n % 50)} for n in range(3000)]
    text = json.dumps(rows, indent=1)
    assert records(imported(saved("long.json", text))[0]) == rows
    with pytest.raises(DataError, match=f"line {4 * 2500 + 3}:"):
        imported(saved("long.json", text.replace('"n": 2500', '"n": ?')))


@pytest.mark.parametrize(
    "tables",
    [
        {"runs": [{"id": 1, "serialized_exp": samples.trinity_pickle(), "reward": 0.5}]},
        {"runs": [{"id": 1}], "runs_blob": [{"id": 1, "experience_bytes": samples.trinity_blob()}]},
    ],
    ids=["0.2.1", "0.6.0"],
)
def test_trinity_experiences_are_rebuilt(imported, saved, tables):
    (batch,) = imported(saved("trinity.db", samples.sqlite(**tables)), table="runs")[0].scan(9)
    assert (batch["tokens"].tolist(), batch["tokens"].dtype) == ([[5, 6, 7]], np.int32)
    assert (batch["reward"].tolist(), batch.versions.tolist()) == ([0.5], [3])


def test_a_query_chooses_rows_and_cannot_change_the_source(imported, saved):
    content = samples.sqlite(steps=samples.as_text(ROWS + ROWS), other=[{"x": 1}])
    path = saved("two.db", content)
    assert_the_sample(
        imported(f"sqlite:///{path}", query="select * from steps where rowid > 5 and ':a' != ''")[0]
    )
    with pytest.raises(DataError, match="readonly"):
        imported(path, query="delete from steps returning *")
    with pytest.raises(rollstore.ConfigError, match=r"needs --table or --query.*other, steps"):
        imported(path)
    with pytest.raises(rollstore.ConfigError, match="has no table 'step'"):
        imported(path, table="step")
    assert path.read_bytes() == content


def test_a_postgresql_table_is_read_in_the_order_of_its_key(imported, postgresql_url):
    engine = sa.create_engine(sa.make_url(postgresql_url).set(drivername="postgresql+psycopg"))
    kinds = [sa.ARRAY(sa.Float), sa.Integer, sa.Numeric, sa.JSON, sa.Boolean, sa.Boolean]
    columns = [sa.Column("id", sa.Integer, primary_key=True), *map(sa.Column, COLUMNS, kinds)]
    table = sa.Table("Warehouse steps", sa.MetaData(), *columns)
    with engine.begin() as connection:
        table.create(connection)
        connection.execute(table.insert(), [row | {"id": n} for n, row in enumerate(ROWS)][::-1])
    rollstore.open(postgresql_url, name="beside the table").close()
    try:
        assert_the_sample(imported(postgresql_url, table=table.name)[0])
        assert_the_sample(imported(engine, table=f"public.{table.name}")[0])
    finally:
        table.drop(engine)
        engine.dispose()


def test_a_duckdb_table_gives_the_sample(imported, tmp_path):
    with pytest.importorskip("duckdb").connect(tmp_path / "steps.duckdb") as connection:
        connection.from_arrow(pa.table(COLUMNS)).create("steps")
    assert_the_sample(imported(tmp_path / "steps.duckdb")[0])


@pytest.mark.parametrize("name", ["source.db", "source.jsonl"])
def test_a_buffer_named_by_its_path_gives_only_what_it_holds(imported, tmp_path, name):
    with rollstore.open(tmp_path / name, name="mine") as source:
        source.delete(source.write({"gone": 1}))
        import_data(ROWS, source)
    assert_the_sample(imported(tmp_path / name, table="mine")[0])


def test_arrays_with_a_row_more_stay_aligned_whatever_their_names(imported, tmp_path):
    np.savez(tmp_path / "a.npz", sensors=np.arange(4.0), values=np.arange(4) * 10, actions=np.arange(3))
    batch = imported(tmp_path / "a.npz", mapping={"obs": "sensors"})[0].take(3)
    found = [batch[name].tolist() for name in ("obs", "action", "next_obs", "values", "next_values")]
    assert found == [[0, 1, 2], [0, 1, 2], [1, 2, 3], [0, 10, 20], [10, 20, 30]]


def test_hdf5_episodes_are_found_beside_other_members(imported, tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["returns"] = [1, 2]
        for steps in (2, 3):
            file[f"episode_{steps}/observations"] = np.arange(steps + 1.0)
            file[f"episode_{steps}/actions"] = np.arange(steps)
    report = imported(tmp_path / "a.h5")[1]
    assert (report.records, report.episodes) == (5, 2)
    assert "Left out, for being no episode: returns." in report.inferred
