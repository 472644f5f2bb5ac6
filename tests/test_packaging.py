"""Installs Rollstore outside the checkout, as a user would, and runs the demo there."""

import json
import os
import subprocess
import sys
import venv
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize("source", ["wheel", "git", "no compiler"])
def test_installed_demo_runs(source, tmp_path):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    if source == "no compiler":
        environment["CC"] = str(tmp_path / "missing")

    def run(*command):
        return subprocess.check_output(command, cwd=tmp_path, env=environment, text=True)

    if source == "wheel":
        run(sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, ROOT)
        url = next(tmp_path.glob("*.whl")).as_uri()
    elif source == "no compiler":
        url = ROOT.as_uri()
    elif (ROOT / ".git").exists():
        url = f"git+{ROOT.as_uri()}"
    else:
        pytest.skip("this is not a git clone")
    venv.create(tmp_path / "env")
    pip = [sys.executable, "-m", "pip", "--python", tmp_path / "env/bin/python"]
    run(*pip, "install", "--quiet", "--constraint", ROOT / "constraints.txt", f"rollstore[demo] @ {url}")
    kernels = json.loads(run(tmp_path / "env/bin/rollstore", "backends", "--json"))["kernels"]
    assert kernels == ("numpy" if source == "no compiler" else "compiled")
    result = json.loads(run(tmp_path / "env/bin/rollstore", "demo", "--json"))
    assert result["lost"] == 0 < result["written"] and result["mean_return"] >= 195
