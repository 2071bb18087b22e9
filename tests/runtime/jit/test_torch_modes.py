"""A trace that asks for one of torch's modes is guarded by it."""

import torch

from builder._compile.questions import TraceWatch
from runtime._jit.frameworks import SETTINGS, setting
from runtime._jit.guards import State


def traced():
    return torch.is_grad_enabled(), torch.backends.cuda.matmul.allow_tf32


def test_only_the_modes_that_a_trace_names_are_asked_and_no_answer_is_kept():
    with (watch := TraceWatch()).watching():
        traced()
    asked = sorted(text for text in watch.questions("__main__") if text.startswith("setting "))
    assert asked == ["setting allow_tf32", "setting is_grad_enabled"]
    assert list(map(State(()).recall, asked)) == ["False", "True"]
    with torch.no_grad():
        assert list(map(State(()).recall, asked)) == ["False", "False"]


def test_this_torch_has_every_mode():
    assert set(map(setting, SETTINGS)) == {"False", "True", "torch.float32", "'highest'"}
