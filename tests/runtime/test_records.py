"""A Record behaves as the NamedTuple that mypy takes it for."""

import copy
import pickle
from typing import NamedTuple

import pytest

from runtime._records import Record


class Ours(Record):
    a: int
    b: int = 2


class Theirs(NamedTuple):
    a: int
    b: int = 2


@pytest.mark.parametrize(
    "use",
    [
        *("K(1)", "K(1, 3)", "K(b=4, a=1)", "K(1, b=4).b", "K()", "K(1, 2, 3)", "K(1, a=1)"),
        *("K(1, c=1)", "K(1, 2, b=2)", "K(1)._replace(b=5)", "K(1)._asdict()", "K._fields"),
        *("K._field_defaults", "K.__match_args__", "K(1) == (1, 2)", "setattr(K(1), 'a', 2)"),
        *("setattr(K(1), 'c', 2)", "pickle.loads(pickle.dumps(K(1, 5)))", "copy.deepcopy(K(7))"),
    ],
)
def test_it_does_as_a_named_tuple(use):
    def outcome(kind):
        try:
            result = eval(use, {"K": kind, "pickle": pickle, "copy": copy})
        except (TypeError, AttributeError) as error:
            return type(error)
        return repr(result).replace(kind.__name__, "K")

    assert outcome(Ours) == outcome(Theirs)
