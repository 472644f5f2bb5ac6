"""The manual's commands, each with the kind of source that it names."""

import fsspec
import sqlalchemy

import rollstore
from rollstore_contrib.data import export_data
from tests.contrib.data.samples import COLUMNS, ROWS, as_text, parquet, table
from tests.support import manual

SQL_TYPES = {
    str: sqlalchemy.Text,
    int: sqlalchemy.BigInteger,
    float: sqlalchemy.Double,
    bool: sqlalchemy.Boolean,
}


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

    rows = as_text(ROWS)
    columns = [sqlalchemy.Column(name, SQL_TYPES[type(value)]) for name, value in rows[0].items()]
    transitions = sqlalchemy.Table("transitions", sqlalchemy.MetaData(), *columns)
    engine = sqlalchemy.create_engine(
        sqlalchemy.make_url(postgresql_url).set(drivername="postgresql+psycopg")
    )
    with engine.begin() as connection:
        transitions.drop(connection, checkfirst=True)
        transitions.create(connection)
        connection.execute(transitions.insert(), rows)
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
