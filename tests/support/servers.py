"""Real servers on free loopback ports, each with a folder of its own. Needs no pytest.

with RedisServer(appendfsync="always") as server:
    buffer = rollstore.open(server.url)
    server.kill()
    server.start()  # the same port and data
"""

import atexit
import contextlib
import glob
import importlib.util
import os
import pwd
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from pathlib import Path

import psutil

HOST = "127.0.0.1"
_REPOSITORY = Path(__file__).resolve().parents[2]
_PATIENCE = 120


class MissingProgram(Exception):
    """A server program is not installed."""


def find_program(name):
    folders = [
        os.environ.get("PATH", ""),
        *sorted(glob.glob("/usr/lib/postgresql/*/bin"), reverse=True),
        "/usr/sbin",
        str(_REPOSITORY / ".venv/servers/bin"),
    ]
    found = shutil.which(name, path=os.pathsep.join(folders))
    if found is None:
        raise MissingProgram(f"{name} is not installed")
    return found


def find_program_apart(package, name):
    """For a program whose name another package has taken. install-servers.sh gives it a folder of its own."""
    found = _REPOSITORY / f".venv/servers-{package}/bin" / name
    if not found.exists():
        raise MissingProgram(f"{package} is not installed")
    return found


def free_port():
    with socket.socket() as probe:
        probe.bind((HOST, 0))
        return probe.getsockname()[1]


class Server:
    """A subclass gives `url`, `_command` and `_greet`, which raises until the server answers."""

    stop_signal = signal.SIGKILL  # the data is about to be deleted anyway

    def __init__(self):
        self.port = free_port()
        self.folder = None
        self._process = None
        self._owner = os.getpid()

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.stop()

    @property
    def pid(self):
        return self._process.pid

    def start(self):
        """Start it, or after `kill` start it again on the same port and data."""
        try:
            if self.folder is None:
                self.folder = Path(tempfile.mkdtemp(prefix="rollstore-server-"))
                atexit.register(self.stop)
                self._prepare()
            self._process = self._spawn(self._command())
            self._wait_until_it_answers()
        except BaseException:
            self.stop()
            raise
        return self

    def kill(self):
        """SIGKILL all its processes, and keep its data."""
        if self._process is not None:
            family = self._freeze()
            _send(family, signal.SIGKILL)
            self._process.wait()
            self._process = None
            while any(map(_is_alive, family)):
                time.sleep(0.01)

    @contextlib.contextmanager
    def paused(self):
        """It keeps its connections and answers nothing, as behind a broken network."""
        family = self._freeze()
        try:
            yield
        finally:
            _send(family, signal.SIGCONT)

    def stop(self):
        """End it and delete its data."""
        if os.getpid() != self._owner:  # a forked child leaves its parent's server alone
            return
        if self._process is not None and self.stop_signal != signal.SIGKILL:
            self._process.send_signal(self.stop_signal)
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(10)
        self.kill()
        if self.folder is not None:
            shutil.rmtree(self.folder, ignore_errors=True)
            self.folder = None
        atexit.unregister(self.stop)

    def _freeze(self):
        if self._process.poll() is not None:
            return []
        parent = psutil.Process(self.pid)
        parent.suspend()  # first, so that it starts no further children
        children = parent.children(recursive=True)
        _send(children, signal.SIGSTOP)
        return [parent, *children]

    def _prepare(self):
        pass

    def _identity(self):
        return {}

    def _spawn(self, command):
        with open(self.folder / "server.log", "ab") as log:
            return subprocess.Popen(
                [str(word) for word in command],
                cwd=self.folder,
                env=os.environ | {"AWS_EC2_METADATA_DISABLED": "true"},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                **self._identity(),
            )

    def _run(self, command):
        if self._spawn(command).wait(_PATIENCE):
            raise self._failure(f"{command[0]} failed")

    def _failure(self, what):
        return RuntimeError(f"{what}:\n{(self.folder / 'server.log').read_text(errors='replace')[-3000:]}")

    def _wait_until_it_answers(self):
        deadline = time.monotonic() + _PATIENCE
        while True:
            try:
                return self._greet()
            except ImportError:
                raise
            except Exception as error:
                if self._process.poll() is not None or time.monotonic() > deadline:
                    raise self._failure(f"{type(self).__name__} did not start") from error
            time.sleep(0.03)


def _send(processes, number):
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(number)


def _is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


class RedisServer(Server):
    """`appendfsync` is "always", "everysec", "no", or None for no persistence.

    `arguments` go to redis-server as they are, e.g. ["--maxmemory", "10mb"].
    """

    def __init__(self, appendfsync="always", password=None, arguments=()):
        super().__init__()
        self._password = password
        self._arguments = [
            *(["--appendonly", "yes", "--appendfsync", appendfsync] if appendfsync else []),
            *(["--requirepass", password] if password else []),
            *arguments,
        ]

    @property
    def url(self):
        return f"redis://{f':{self._password}@' if self._password else ''}{HOST}:{self.port}/0"

    def _program(self):
        return find_program("redis-server")

    def _command(self):
        address = ["--bind", HOST, "--port", self.port]
        return [self._program(), *address, "--dir", self.folder, "--save", "", *self._arguments]

    def _greet(self):
        import redis

        with redis.Redis.from_url(self.url) as client:
            client.exists("loaded")  # refused while it reads its files


class Redis6Server(RedisServer):
    def _program(self):
        return find_program_apart("redis6", "redis-server")


class _PostgreSQLProgram(Server):
    @property
    def url(self):
        return f"postgresql://postgres@{HOST}:{self.port}/postgres"

    def _identity(self):
        if os.geteuid():
            return {}
        try:  # PostgreSQL and PgBouncer refuse to run as root
            user = pwd.getpwnam("postgres")
        except KeyError:
            user = pwd.getpwnam("nobody")
        return {"user": user.pw_uid, "group": user.pw_gid, "extra_groups": []}

    def _prepare(self):
        if identity := self._identity():
            os.chown(self.folder, identity["user"], identity["group"])

    def _greet(self):
        import psycopg

        psycopg.connect(self.url, connect_timeout=5).close()


class PostgreSQLServer(_PostgreSQLProgram):
    stop_signal = signal.SIGQUIT  # SIGKILL would leave its shared memory behind

    def __init__(self, fsync=False):
        super().__init__()
        self._fsync = fsync

    def _prepare(self):
        super()._prepare()
        settings = ["-A", "trust", "-U", "postgres", "-E", "UTF8", "--no-locale", "--no-sync"]
        self._run([find_program("initdb"), "-D", self.folder / "data", *settings])

    def _command(self):
        settings = {
            "listen_addresses": HOST,
            "port": self.port,
            "unix_socket_directories": "",
            "fsync": "on" if self._fsync else "off",
            "dynamic_shared_memory_type": "mmap",
            "max_connections": 200,
        }
        program = Path(find_program("initdb")).resolve().with_name("postgres")
        return [program, "-D", self.folder / "data", *(f"--{key}={value}" for key, value in settings.items())]


class PgBouncer(_PostgreSQLProgram):
    """In transaction mode, before the server at `port`. Its clients take turns on `sessions` connections."""

    def __init__(self, port, sessions=2):
        super().__init__()
        self._behind, self._sessions = port, sessions

    def _prepare(self):
        super()._prepare()
        settings = {
            "listen_addr": HOST,
            "listen_port": self.port,
            "unix_socket_dir": "",
            "auth_type": "any",
            "pool_mode": "transaction",
            "default_pool_size": self._sessions,
            "server_round_robin": 1,
        }
        lines = ["[databases]", f"* = host={HOST} port={self._behind} user=postgres", "[pgbouncer]"]
        lines += [f"{key} = {value}" for key, value in settings.items()]
        (self.folder / "pgbouncer.ini").write_text("\n".join(lines) + "\n")

    def _command(self):
        return [find_program("pgbouncer"), "pgbouncer.ini"]


class MariaDBServer(Server):
    """Without `fsync`, commits survive a kill of the server but not a power cut."""

    def __init__(self, fsync=False, arguments=()):
        super().__init__()
        self._fsync, self._arguments = fsync, arguments

    @property
    def url(self):
        # Otherwise PyMySQL reads all the system's certificates for each connection.
        return f"mysql://root@{HOST}:{self.port}/rollstore?ssl_disabled=true"

    def _settings(self):
        return [
            "--no-defaults",
            f"--datadir={self.folder / 'data'}",
            "--innodb-log-file-size=32M",
            "--skip-name-resolve",
            *([] if os.geteuid() else ["--user=root"]),
        ]

    def _prepare(self):
        # Without grant tables the server needs no system tables, which take seconds to install.
        (self.folder / "data" / "rollstore").mkdir(parents=True)
        self._run([find_program("mariadbd"), *self._settings(), "--bootstrap"])

    def _command(self):
        return [
            find_program("mariadbd"),
            *self._settings(),
            "--skip-grant-tables",
            f"--bind-address={HOST}",
            f"--port={self.port}",
            f"--socket={self.folder / 'socket'}",
            f"--innodb-flush-log-at-trx-commit={1 if self._fsync else 2}",
            *self._arguments,
        ]

    def _greet(self):
        import pymysql

        pymysql.connect(host=HOST, port=self.port, user="root", read_timeout=5, ssl_disabled=True).close()


class MySQLServer(MariaDBServer):
    """Oracle's MySQL with its defaults, such as the binary log and accounts. `root` has no password."""

    def _program(self):
        return [
            find_program_apart("mysql", "mysqld"),
            "--no-defaults",
            f"--datadir={self.folder / 'data'}",
            *([] if os.geteuid() else ["--user=root"]),
        ]

    def _prepare(self):
        self._run([*self._program(), "--initialize-insecure"])
        (self.folder / "start.sql").write_text("CREATE DATABASE IF NOT EXISTS rollstore;\n")

    def _command(self):
        return [
            *self._program(),
            "--mysqlx=OFF",
            f"--bind-address={HOST}",
            f"--port={self.port}",
            f"--socket={self.folder / 'socket'}",
            f"--init-file={self.folder / 'start.sql'}",
            f"--innodb-flush-log-at-trx-commit={1 if self._fsync else 2}",
            f"--sync-binlog={int(self._fsync)}",
            *self._arguments,
        ]


class S3Server(Server):
    """moto, with one empty bucket. It keeps objects in memory, so `kill` loses them."""

    bucket = "bucket"

    @property
    def url(self):
        return f"http://{HOST}:{self.port}"

    @property
    def storage_options(self):
        """For fsspec. With keys and an endpoint given, the client asks nobody else for them."""
        return {"key": "dummy-key", "secret": "dummy-secret", "endpoint_url": self.url}

    def _command(self):
        if importlib.util.find_spec("moto") is None:
            raise MissingProgram("moto is not installed")
        os.environ["AWS_EC2_METADATA_DISABLED"] = "true"  # for the clients in this process and its children
        return [sys.executable, "-m", "moto.server", "-H", HOST, "-p", self.port]

    def _greet(self):
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        direct.open(urllib.request.Request(f"{self.url}/{self.bucket}", method="PUT"), timeout=60).close()
