"""Builds the native launcher. Without a C compiler, the runtime falls back to Python."""

from pathlib import Path

from setuptools import Extension, setup

NATIVE = Path("runtime/native")

setup(
    ext_modules=[
        Extension(
            "runtime._native",
            sources=sorted(map(str, NATIVE.glob("*.c"))),
            depends=[str(NATIVE / "launcher.h")],
            extra_compile_args=["-O2", "-g0", "-std=gnu11", "-fvisibility=hidden", "-fno-plt"],
            libraries=["m"],
            py_limited_api=True,
            optional=True,
        )
    ],
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
