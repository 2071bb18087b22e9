"""Ways in which libraries keep settings. Each function is what one kernel stores."""

import collections
import contextvars
import enum
import functools
import importlib
import logging
import operator
import os
import types
from os import environ

import cutlass
import library
import numpy
from cutlass import cute

RANK = int(os.environ.get("LOCAL_RANK", "0"))
LOG = logging.getLogger("habits")
MODE = contextvars.ContextVar("mode", default=1)
SPACE = types.SimpleNamespace(tile=1)
FALLBACKS = collections.defaultdict(int)
MEMO = {}
fast, exact = (lambda: 1), (lambda: 2)
ACTIVATION = fast


class Settings(dict):
    tile = 1


class Kind(enum.Enum):
    WIDE = 1


SETTINGS, Kind.WIDE.tile = Settings(), 1


@functools.cache
def shared():
    return Settings()


@functools.lru_cache
def width():
    return int(environ.get("HABITS_WIDTH", "1"))


@functools.singledispatch
def bits(value):
    return 1


def optional():
    try:
        import fast_path
    except ImportError:
        return 1
    return fast_path.TILE


VALUES = {
    "singleton": lambda _: shared().tile,
    "cached": lambda _: width(),
    "optional": lambda _: optional(),
    "version": lambda _: len(getattr(library, "__version__", "")),
    "subclass": lambda _: SETTINGS.tile,
    "enum": lambda _: Kind.WIDE.tile,
    "factory": lambda _: FALLBACKS.copy()["tile"],
    "dispatch": lambda _: bits(3),
    "level": lambda _: LOG.isEnabledFor(logging.DEBUG),
    "imported": lambda _: importlib.import_module("library").BIAS,
    "getter": lambda _: operator.attrgetter("BIAS")(library),
    "context": lambda _: MODE.get(),
    "lambda": lambda _: ACTIVATION(),
    "table": lambda _: cutlass.utils.get_smem_capacity_in_bytes("sm_90"),
    "namespace": lambda _: SPACE.tile,
    "memo": lambda _: MEMO.setdefault("tile", 1),
    "rank": lambda _: RANK,
    "attributes": lambda self: int(self.size) + self.space.tile + self.table["a"] + self.second(),
}


class Store:
    def __init__(self, name):
        self.value = VALUES[name]
        self.size, self.space, self.log = numpy.int64(1), types.SimpleNamespace(tile=1), LOG
        self.table, self.second = collections.OrderedDict(a=1), exact

    @cute.kernel
    def kernel(self, out: cute.Pointer):
        cute.make_tensor(out, cute.make_layout(1))[0] = cutlass.Float32(self.value(self))

    @cute.jit
    def __call__(self, out: cute.Pointer):
        self.kernel(out).launch(grid=[1, 1, 1], block=[1, 1, 1], min_blocks_per_mp=2)


def compiled(name, compile_=None):
    out = cute.runtime.make_ptr(cutlass.Float32, 0)
    return (compile_ or cute.compile)(Store(name), out)
