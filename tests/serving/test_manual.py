"""The examples of the pages on serving and operations, on loopback."""

import subprocess
import sys

import rollstore
from tests.support import manual
from tests.support.servers import free_port

WORKER = """
import os, rollstore
url = os.environ["ROLLSTORE_URL"]
with rollstore.open(url, options={"connect_timeout": 60}) as buffer:
    buffer.write({"n": 7})
"""


def test_a_client_opens_the_url_that_the_server_prints(tmp_path):
    (tmp_path / "worker.py").write_text(WORKER)
    then = (
        " > url &\nuntil [ -s url ]; do kill -0 $!; sleep 0.1; done\nROLLSTORE_URL=$(<url) python worker.py"
    )
    replace = {"replay.db": "replay.db" + then}
    manual.shell("serving.md", "console", "replay.db", folder=tmp_path, replace=replace)
    with rollstore.open(tmp_path / "replay.db") as buffer:
        assert buffer.take(1, timeout=0)["n"].tolist() == [7]


def test_a_client_with_the_key_reaches_a_server_on_tcp(tmp_path):
    (tmp_path / "worker.py").write_text(WORKER + "    print('took', buffer.take(1)['n'])")
    address = f"127.0.0.1:{free_port()}"
    replace = {"0.0.0.0:7447": f"{address} &\nROLLSTORE_URL=rollstore://{address} python worker.py"}
    assert "took [7]" in manual.shell("serving.md", "console", "--listen", folder=tmp_path, replace=replace)


def test_the_slurm_script_saves_what_its_workers_wrote(tmp_path):
    (tmp_path / "worker.py").write_text(WORKER)
    here = {
        "srun ": "",
        "$TMPDIR": ".",
        "$(hostname)": "127.0.0.1",
        "0.0.0.0": "127.0.0.1",
        "7447": free_port(),
    }
    manual.shell("operations.md", "sh", "srun", folder=tmp_path, replace=here)
    with rollstore.restore(tmp_path / "replay.snapshot", "queue://") as restored:
        assert restored.take(1, timeout=0)["n"].tolist() == [7]


def test_a_backup_restores(tmp_path):
    with rollstore.open(tmp_path / "replay.db") as buffer:
        buffer.write({"n": 7})
        manual.shell("operations.md", "console", "backup", folder=tmp_path)
    with rollstore.open(tmp_path / "restored.db") as restored:
        assert restored.take(1, timeout=0)["n"].tolist() == [7]


def test_a_preempted_learner_starts_again_with_its_records(tmp_path):
    program = manual.block("operations.md", "python", "SIGTERM")
    program += (
        "\nreplay.write({'n': 0})\nprint(len(replay))\nsignal.raise_signal(signal.SIGTERM)\nprint('went on')"
    )
    printed = [subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path) for _ in range(2)]
    assert printed == [b"1\n", b"2\n"]
