"""The `schema` command."""

import argparse

from runtime._console import print_json

from .._spec.json_schema import spec_schema


def configure(parser: argparse.ArgumentParser) -> None:
    """It has no options."""


def run(args: argparse.Namespace) -> int:
    print_json(spec_schema())
    return 0
