"""The context-parallel exchanges, which send parcels of any bits."""

import math
from typing import Any, Unpack

from .._bundle import Bundle
from .._errors import CallError, listed
from .._formats.dtypes import find_dtype
from ._groups import Group, whole_number
from ._lamport import EMPTY_WORD
from ._operation import Operation, Options, Poller
from ._workspace import Region

_SIGNALS, _PARCELS = 1, 2  # the protocols of older bundles, and of today's
_SLOTS, _FIRST_EPOCH = 2, 1  # Signals start at 0.
_PARCEL_WORDS = 128
_SIGNALLED_BLOCK_WORDS, _SIGNALLED_BLOCK_COLUMNS = 512, 512


class _Exchange(Operation):
    _DTYPES: tuple[str, ...] = ("bf16", "f16", "f8e4m3")

    def _describe(self, dtype: Any, heads: int, width_name: str, width: int) -> dict[str, Any]:
        """Checks what a token holds, and gives the axes that the kernels are chosen by."""
        found = find_dtype(dtype)
        if found is None or found.name not in self._DTYPES:
            raise CallError(
                f"{self._name}: dtype: expected one of {listed(self._DTYPES)}, got {dtype!r}."
            )
        unit = 128 // found.bits
        whole_number(f"{self._name}: heads", heads, 1, 1024)
        whole_number(f"{self._name}: {width_name}", width, unit, 65536, unit)
        self._heads, self._width, self._dtype = heads, width, found.name
        self._words = heads * width * found.bits // 32
        return {"world": self._group.size, "dtype": found.name}

    def _choose_protocol(self, sender: str) -> None:
        variants = self._bundle[sender].variants if sender in self._bundle else []
        older = any(variant.params.get("protocol") == _SIGNALS for variant in variants)
        self._protocol = _SIGNALS if older else _PARCELS

    def _open_slots(self, parcels: int, **beside_signals: Region) -> None:
        """`parcels` is how many a token has. A block polls for each."""
        world, self._blocks = self._group.size, self.capacity * parcels
        shape = (_SLOTS, world, self.capacity, self._words)
        if self._protocol == _PARCELS:
            notes = Region("i32", (_SLOTS, self.capacity, parcels, world, 2), EMPTY_WORD)
            regions = {"payload": Region("i32", shape, EMPTY_WORD), "notes": notes}
        else:
            regions = {"signals": Region("i32", shape[:2]), "payload": Region("i32", shape)}
            regions |= beside_signals
        self._open(regions, _FIRST_EPOCH, (self._heads, self._width, self._dtype))
        first_table, *_ = self._workspace.tables.values()
        self._buffers = self._workspace.tensors | {"table": first_table}


class _Gather(_Exchange):
    def _start(self, kind: str, axes: dict[str, Any]) -> None:
        self._choose_protocol(f"{kind}_send")
        self._open_slots(-(-self._words // _PARCEL_WORDS))
        self._send, self._collect = self._on_transport(
            (f"{kind}_send", axes), (f"{kind}_collect", axes)
        )

    def _gather(self, x: Any, out: Any, stream: Any) -> None:
        send = self._step(self._send, x=x, **self._buffers)
        self._run([send, self._step(self._collect, out=out, **self._buffers)], out, stream)

    def _pollers(self) -> list[Poller]:
        if self._protocol == _PARCELS:
            return [Poller(self._collect, self._blocks)]
        rows = self.capacity * self._group.size
        return [Poller(self._collect, rows * -(-self._words // _SIGNALLED_BLOCK_WORDS))]


class QueryGather(_Gather):
    """[tokens, heads, head_dim] from each rank, as [tokens, ranks * heads, head_dim]."""

    def __init__(
        self,
        bundle: Bundle,
        group: Group,
        *,
        heads: int,
        head_dim: int,
        capacity: int,
        dtype: Any = "bf16",
        **options: Unpack[Options],
    ) -> None:
        super().__init__(bundle, group, capacity, **options)
        self._start("query", self._describe(dtype, heads, "head_dim", head_dim))

    def __call__(self, x: Any, out: Any, *, stream: Any = None) -> None:
        self._tokens("x", x, out)
        self._expect_each_token("x", x, self._heads, self._width)
        self._expect_each_token("out", out, self._heads * self._group.size, self._width)
        self._gather(x, out, stream)


class KVGather(_Gather):
    """[tokens, width] from each rank, as [ranks * tokens, width]."""

    def __init__(
        self,
        bundle: Bundle,
        group: Group,
        *,
        width: int,
        capacity: int,
        dtype: Any = "bf16",
        **options: Unpack[Options],
    ) -> None:
        super().__init__(bundle, group, capacity, **options)
        self._start("kv", self._describe(dtype, 1, "width", width))

    def __call__(self, x: Any, out: Any, *, stream: Any = None) -> None:
        self._tokens("x", x, out, self._group.size)
        self._expect_each_token("x", x, self._width)
        self._expect_each_token("out", out, self._width)
        self._gather(x, out, stream)


class AttentionMerge(_Exchange):
    """Sends each rank its heads of the partial attention outputs, and merges them there."""

    _DTYPES = ("bf16", "f16")

    def __init__(
        self,
        bundle: Bundle,
        group: Group,
        *,
        heads: int,
        head_dim: int,
        capacity: int,
        dtype: Any = "bf16",
        base_2: bool = False,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(bundle, group, capacity, **options)
        axes = self._describe(dtype, heads, "head_dim", head_dim)
        self._choose_protocol("attention_send")
        self._send = self._kernel("attention_send", **axes)
        self._merge = self._kernel("attention_merge", **axes)
        self._to_base_2 = 1.0 if base_2 else math.log2(math.e)
        parcels = heads * -(-head_dim // (2 * _PARCEL_WORDS))
        self._open_slots(parcels, levels=Region("f32", (_SLOTS, group.size, capacity, heads)))
        if self._protocol == _SIGNALS:
            self._blocks = capacity * heads * -(-head_dim // _SIGNALLED_BLOCK_COLUMNS)
        self._on_transport()

    def __call__(
        self,
        x: Any,
        lse: Any,
        out: Any,
        lengths: Any = None,
        starts: Any = None,
        *,
        stream: Any = None,
    ) -> None:
        self._tokens("x", x, out)
        self._expect_each_token("x", x, self._heads * self._group.size, self._width)
        self._expect_each_token("out", out, self._heads, self._width)
        given = {"x": x, "lse": lse, "lengths": lengths, "starts": starts}
        send = self._step(self._send, **given, to_base_2=self._to_base_2, **self._buffers)
        self._run([send, self._step(self._merge, out=out, **self._buffers)], out, stream)

    def _pollers(self) -> list[Poller]:
        return [Poller(self._merge, self._blocks)]
