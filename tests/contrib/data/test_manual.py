"""The manual's commands, each with the kind of source that it names."""

import fsspec
import pandas
import sqlalchemy

import rollstore
from rollstore_contrib.data import export_data
from tests.contrib.data.samples import COLUMNS, ROWS, as_text, parquet, table
from tests.support import manual


def test_the_commands_import_each_source_and_export_all(
    tmp_path, saved, imported, s3, postgresql_url, monkeypatch
):
    minari = tmp_path / "human-v2"
    export_data(imported(saved("expert.csv", table()))[0], minari, format="minari")

    runs = {"sensors": COLUMNS["obs"], "action": COLUMNS["action"], "reward": COLUMNS["reward"]}
    runs["done"] = [False] * 4 + [True]
    fsspec.filesystem("s3", **s3.storage_options).pipe("bucket/runs/0.parquet", parquet(runs))
    for variable, option in [
        ("ENDPOINT_URL", "endpoint_url"),
        ("ACCESS_KEY_ID", "key"),
        ("SECRET_ACCESS_KEY", "secret"),
    ]:
        monkeypatch.setenv(f"AWS_{variable}", s3.storage_options[option])

    engine = sqlalchemy.create_engine(
        sqlalchemy.make_url(postgresql_url).set(drivername="postgresql+psycopg")
    )
    pandas.DataFrame(as_text(ROWS)).to_sql("transitions", engine, index=False, if_exists="replace")
    engine.dispose()

    here = {
        "~/.minari/datasets/D4RL/door/human-v2": minari,
        "postgresql://localhost/warehouse": f"'{postgresql_url}'",
    }
    manual.shell("data.md", "sh", folder=tmp_path, replace=here)

    with rollstore.open(tmp_path / "replay.db") as buffer:
        assert len(buffer) == 4 * len(ROWS)
    for export in ("replay.parquet", "pick-and-place"):
        assert imported(tmp_path / export)[1].records == 4 * len(ROWS)
