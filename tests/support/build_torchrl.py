"""Compiles TorchRL's extension again if it does not load beside the installed PyTorch.

TorchRL's prioritized samplers need the extension, and a wheel's copy fits only the PyTorch that it was built
with. The wheel holds the sources, so a C++ compiler is all that this takes.
"""

import ctypes
import importlib.util
import os
import subprocess
import sysconfig
from pathlib import Path

import torch


def main():
    package = Path(importlib.util.find_spec("torchrl").origin).parent
    extension = package / f"_torchrl{sysconfig.get_config_var('EXT_SUFFIX')}"
    try:
        ctypes.CDLL(str(extension))
    except OSError:
        compile_extension(sorted(package.glob("csrc/*.cpp")), built := extension.with_suffix(".new"))
        built.replace(extension)


def compile_extension(sources, target):
    home = Path(torch.__file__).parent
    headers = [home / "include", home / "include/torch/csrc/api/include", sysconfig.get_path("include")]
    command = [os.environ.get("CXX", "c++"), "-std=c++20", "-O3", "-shared", "-fPIC", "-fvisibility=hidden"]
    command += ["-DNDEBUG", *(f"-I{folder}" for folder in headers)]  # without assertions, as in its wheels
    command += [*sources, f"-L{home / 'lib'}", "-lc10", "-ltorch", "-ltorch_cpu", "-ltorch_python"]
    subprocess.run([*command, "-o", target], check=True)


if __name__ == "__main__":
    main()
