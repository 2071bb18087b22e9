"""Builds the native launcher, and puts specs/ inside the builder.

Without a C compiler the install still succeeds, and the runtime falls back to Python.
"""

import copy
import shutil
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.command.build_py import build_py
from setuptools.errors import CCompilerError

NATIVE = Path("runtime/native")


class BuildWithSpecs(build_py):
    def run(self) -> None:
        if self.editable_mode:
            super().run()
            return
        # setuptools would ship whatever an earlier build left, deleted modules included.
        for package in ("builder", "runtime"):
            shutil.rmtree(Path(self.build_lib, package), ignore_errors=True)
        super().run()
        unwanted = shutil.ignore_patterns("__pycache__", ".*")
        shutil.copytree("specs", Path(self.build_lib, "builder/_specs"), ignore=unwanted)


class BuildAsOneUnit(build_ext):
    """Link-time optimisation takes a tenth off a call, but not every linker can do it."""

    def build_extension(self, extension: Extension) -> None:
        whole = copy.deepcopy(extension)
        whole.extra_compile_args.append("-flto")
        whole.extra_link_args += whole.extra_compile_args
        try:
            super().build_extension(whole)
        except CCompilerError:
            super().build_extension(extension)


setup(
    cmdclass={"build_py": BuildWithSpecs, "build_ext": BuildAsOneUnit},
    ext_modules=[
        Extension(
            "runtime._native",
            sources=sorted(map(str, NATIVE.glob("*.c"))),
            depends=sorted(map(str, NATIVE.glob("*.h"))),
            extra_compile_args=["-O2", "-g0", "-std=gnu11", "-fvisibility=hidden", "-fno-plt"],
            libraries=["m"],
            py_limited_api=True,
            optional=True,
        )
    ],
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
