"""Builds the C++ core with CMake. Everything else is declared in pyproject.toml."""

import os
import shlex
import subprocess
import sys
from pathlib import Path

import pybind11
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext


class CMakeBuild(build_ext):
    def build_extension(self, ext: Extension) -> None:
        package = Path(self.get_ext_fullpath(ext.name)).resolve().parent
        build = Path(self.build_temp).resolve()
        configure = [
            *("cmake", "-S", str(Path(__file__).resolve().parent), "-B", str(build)),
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


setup(
    ext_modules=[Extension("popart_autodiff_py._core", sources=[])],
    cmdclass={"build_ext": CMakeBuild},
)
