"""Copies what a backend stored to files and back, with each storage's own tools and none of Rollstore's."""

import shutil
import subprocess
import uuid
from urllib.parse import urlsplit

from tests.support.servers import find_program

NAME = "golden"
FILES = {"sqlite": "buffer.db", "duckdb": "buffer.duckdb", "jsonl": "buffer.jsonl"}


def _sql_connection(url):
    if url.startswith("postgresql"):
        import psycopg

        return psycopg.connect(url, autocommit=True)
    import pymysql

    parts = urlsplit(url)
    login = {"user": parts.username, "password": parts.password or "", "database": parts.path[1:]}
    return pymysql.connect(host=parts.hostname, port=parts.port, autocommit=True, **login)


def _s3(settings):
    import fsspec

    system = fsspec.filesystem("s3", use_listings_cache=False, **settings["options"]["storage_options"])
    return system, settings["path"].removeprefix("s3://").rpartition("/")[0]


def empty_place(kind, settings):
    """Settings for storage that holds nothing else."""
    if kind in ("postgresql", "mysql"):
        database = f"golden_{uuid.uuid4().hex[:8]}"
        with _sql_connection(settings["path"]) as connection:
            connection.cursor().execute(f"CREATE DATABASE {database}")
        settings = {"path": f"{settings['path'].rpartition('/')[0]}/{database}"}
    return settings | {"name": NAME}


def save(kind, settings, scratch, folder):
    if kind in FILES:
        shutil.copytree(scratch, folder, ignore=shutil.ignore_patterns("*-lock"))
        return
    folder.mkdir(parents=True)
    if kind == "jsonl-s3":
        system, prefix = _s3(settings)
        system.get(f"{prefix}/", f"{folder}/", recursive=True)
    elif kind == "redis":
        import redis

        with redis.Redis.from_url(settings["path"]) as client:
            dumps = [f"{key.decode()} {client.dump(key).hex()}\n" for key in sorted(client.keys())]
        (folder / "keys.txt").write_text("".join(dumps))
    else:
        statements = (
            _dump_postgresql(settings["path"]) if kind == "postgresql" else _dump_mysql(settings["path"])
        )
        (folder / "dump.sql").write_text("".join(f"{statement};\n" for statement in statements))


def _dump_postgresql(url):
    dump = subprocess.check_output([find_program("pg_dump"), "--inserts", "--no-owner", url], text=True)
    lines = [
        line for line in dump.splitlines() if line and not line.startswith(("--", "\\", "SET", "SELECT"))
    ]
    return "\n".join(lines).removesuffix(";").split(";\n")


def _dump_mysql(url):
    with _sql_connection(url) as connection, connection.cursor() as cursor:
        cursor.execute("SHOW TABLES")
        for (table,) in cursor.fetchall():
            cursor.execute(f"SHOW CREATE TABLE {table}")
            yield cursor.fetchone()[1]
            cursor.execute(f"SELECT * FROM {table}")
            for row in cursor.fetchall():
                values = (f"X'{value.hex()}'" if isinstance(value, bytes) else repr(value) for value in row)
                yield f"INSERT INTO {table} VALUES ({', '.join(values)})"


def load(kind, settings, scratch, folder):
    if kind in FILES:
        shutil.copytree(folder, scratch, dirs_exist_ok=True)
    elif kind == "jsonl-s3":
        system, prefix = _s3(settings)
        system.put(f"{folder}/", f"{prefix}/", recursive=True)
    elif kind == "redis":
        import redis

        with redis.Redis.from_url(settings["path"]) as client:
            for key, dump in map(str.split, (folder / "keys.txt").read_text().splitlines()):
                client.restore(key, 0, bytes.fromhex(dump), replace=True)
    else:
        with _sql_connection(settings["path"]) as connection:
            for statement in (folder / "dump.sql").read_text().split(";\n")[:-1]:
                connection.cursor().execute(statement)


def read_log(folder, name="log.txt"):
    """The headers by position and the chunks by key."""
    rows = [line.split() for line in (folder / name).read_text().splitlines()]
    log = {int(key): bytes.fromhex(data) for key, data in rows if key.isdigit()}
    return log, {key: bytes.fromhex(data) for key, data in rows if not key.isdigit()}
