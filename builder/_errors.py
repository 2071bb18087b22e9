"""The ways a build fails. Each is shown as its message, with no traceback."""


class BuildError(Exception):
    """The work failed."""

    exit_status = 1


class UsageError(BuildError):
    """The command line is wrong."""

    exit_status = 2


class SpecError(UsageError):
    """A spec is wrong. The message starts with `file:line`."""


class VariantError(BuildError):
    """One variant cannot be built. The others can go on."""
