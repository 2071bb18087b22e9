"""The ways a build fails. Each is shown as its message, with no traceback."""

from runtime._errors import Error, UsageError


class BuildError(Error):
    """The work failed."""


class SpecError(UsageError):
    """A spec is wrong. The message starts with `file:line`."""


class VariantError(BuildError):
    """One variant cannot be built. The others can go on."""


def missing_extra(extra: str, problem: str) -> BuildError:
    return BuildError(
        f"{problem}. Install Cubinet's `{extra}` extra, cubinet[{extra}]: "
        f'pip install ".[{extra}]" in a checkout.'
    )
