"""Compiles the kernels when a wheel is built. Without a compiler the wheel is pure Python."""

import shutil
import sysconfig
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

KERNELS = Path(__file__).parent / "core" / "rollstore" / "_kernels"
MODULE_FILE = f"native{sysconfig.get_config_var('EXT_SUFFIX')}"


def compile_kernels(folder: Path) -> Path:
    import numpy
    from Cython.Build import cythonize
    from setuptools import Distribution, Extension

    extension = Extension(
        "rollstore._kernels.native",
        [str(KERNELS / "native.pyx")],
        include_dirs=[numpy.get_include()],
        # A fused multiply-add would round otherwise than NumPy does.
        extra_compile_args=["-O3", "-g0", "-ffp-contract=off"],
    )
    modules = cythonize([extension], build_dir=str(folder), quiet=True)
    command = Distribution({"ext_modules": modules}).get_command_obj("build_ext")
    command.build_lib = command.build_temp = str(folder)
    command.ensure_finalized()
    command.run()
    return Path(command.get_ext_fullpath(extension.name))


def compile_in_place() -> None:
    """For a checkout. Processes that have the old file loaded keep it."""
    target = KERNELS / MODULE_FILE
    changed = max(source.stat().st_mtime for source in KERNELS.glob("*.p[yx][xi]"))
    if not target.exists() or target.stat().st_mtime < changed:
        target.unlink(missing_ok=True)
        with tempfile.TemporaryDirectory() as folder:
            shutil.move(compile_kernels(Path(folder)), target)


class KernelsHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        from setuptools.errors import CCompilerError, ExecError, PlatformError

        self._folder = tempfile.TemporaryDirectory()
        try:
            if version == "editable":
                compile_in_place()
            else:
                built = compile_kernels(Path(self._folder.name))
                build_data["force_include"][str(built)] = f"rollstore/_kernels/{MODULE_FILE}"
                build_data.update(pure_python=False, infer_tag=True)
        except (CCompilerError, ExecError, PlatformError) as error:
            self.app.display_warning(f"Rollstore will use its slower NumPy kernels: {error}")

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self._folder.cleanup()


if __name__ == "__main__":
    compile_in_place()
