"""Builds the native launcher, and puts specs/ inside the builder."""

import shutil
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.command.build_py import build_py
from setuptools.errors import CCompilerError, ExecError

NATIVE = Path("runtime/native")


class BuildLauncher(build_ext):
    def build_extension(self, extension: Extension) -> None:
        try:
            super().build_extension(extension)
        except (CCompilerError, ExecError) as error:
            raise SystemExit(
                f"error: Cubinet's launcher is written in C, and could not be compiled: {error}\n"
                "Install a C compiler and Python's headers (on Debian, gcc and python3-dev), or "
                "install a wheel that scripts/build-wheel made on a machine that has them."
            ) from None


class BuildWithSpecs(build_py):
    def run(self) -> None:
        if self.editable_mode:
            super().run()
            return
        # setuptools would ship whatever an earlier build left, deleted modules included.
        for package in ("builder", "cubinet", "runtime"):
            shutil.rmtree(Path(self.build_lib, package), ignore_errors=True)
        super().run()
        unwanted = shutil.ignore_patterns("__pycache__", ".*")
        shutil.copytree("specs", Path(self.build_lib, "builder/_specs"), ignore=unwanted)


setup(
    cmdclass={"build_ext": BuildLauncher, "build_py": BuildWithSpecs},
    ext_modules=[
        Extension(
            "runtime._native",
            sources=[str(NATIVE / "unity.c")],
            depends=sorted(map(str, NATIVE.iterdir())),
            extra_compile_args=["-O2", "-g0", "-std=gnu11", "-fvisibility=hidden", "-fno-plt"],
            libraries=["m"],
            py_limited_api=True,
        )
    ],
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
