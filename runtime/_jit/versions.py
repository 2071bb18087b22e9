"""The versions of the CuTe DSL whose private names dsl.py knows."""

from .._errors import Error

KNOWN_VERSIONS = ("4.8", "4.9")


def check_version(version: str) -> None:
    if ".".join(version.split(".")[:2]) not in KNOWN_VERSIONS:
        raise Error(
            f"The CuTe DSL (nvidia-cutlass-dsl): expected version {' or '.join(KNOWN_VERSIONS)}, "
            f"found {version}. Cubinet relies on private names that any other may have changed. "
            f"Run: pip install 'nvidia-cutlass-dsl=={KNOWN_VERSIONS[-1]}.*'"
        )
