"""Builds the C++ core with CMake. Everything else is declared in pyproject.toml."""

import os
import shlex
import subprocess
import sys
from pathlib import Path

import pybind11
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).resolve().parent
PACKAGE = "popart_autodiff_py"


class CMakeBuild(build_ext):
    def build_extension(self, ext: Extension) -> None:
        package = Path(self.get_ext_fullpath(ext.name)).resolve().parent
        build = Path(self.build_temp).resolve()
        configure = [
            *("cmake", "-S", str(ROOT), "-B", str(build)),
            f"-DPython_EXECUTABLE={sys.executable}",
            f"-Dpybind11_DIR={pybind11.get_cmake_dir()}",
            *shlex.split(os.environ.get("CMAKE_ARGS", "")),
        ]
        jobs = os.environ.get("CMAKE_BUILD_PARALLEL_LEVEL", str(os.cpu_count() or 1))
        release = ("--config", "Release")
        subprocess.run(configure, check=True)
        subprocess.run(["cmake", "--build", str(build), *release, "-j", jobs], check=True)
        subprocess.run(
            ["cmake", "--install", str(build), *release, "--prefix", str(package)], check=True
        )

    def copy_extensions_to_source(self) -> None:
        """For an editable install. The PopART transform is a plain library, and may be absent."""
        super().copy_extensions_to_source()
        for library in Path(self.build_lib, PACKAGE).glob("libpopart_autodiff_transform.*"):
            self.copy_file(str(library), str(ROOT / PACKAGE / library.name))


setup(
    ext_modules=[Extension(f"{PACKAGE}._core", sources=[])],
    cmdclass={"build_ext": CMakeBuild},
)
