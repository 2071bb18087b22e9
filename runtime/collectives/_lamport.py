"""The operations on Lamport mailboxes: the all-gather and the all-reduces."""

from typing import Any, NamedTuple, Unpack

from .._bundle import Bundle
from ._groups import Group, whole_number
from ._operation import Operation, Options, Poller, Step
from ._workspace import Region

GENERATIONS = 3
EMPTY_HALVES, EMPTY_WORD = 0x80008000, 0x80000000
FRAGMENT, BLOCK_COLUMNS = 8, 1024
_MOST_COLUMNS = 1 << 20
# With one shot a rank receives every rank's whole tensor, so more ranks need two shots sooner.
_ONE_SHOT_TOKENS = {2: 65535, 4: 64, 8: 16, 16: 8}


def mailbox(sources: int, tokens: int, columns: int, empty: int = EMPTY_HALVES) -> Region:
    return Region("bf16", (GENERATIONS, sources, tokens, columns), empty)


def blocks_for(tokens: int, columns: int) -> int:
    return tokens * -(-columns // BLOCK_COLUMNS)


class Routed(NamedTuple):
    """A contribution still to be made up: `scale * sum(weights * rows[indices]) + shared`."""

    rows: Any
    indices: Any
    weights: Any
    shared: Any = None
    scale: float = 1.0


class AllGather(Operation):
    """Each rank's columns, side by side: a publication and the Lamport copy."""

    def __init__(
        self,
        bundle: Bundle,
        group: Group,
        *,
        hidden: int,
        capacity: int,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(bundle, group, capacity, **options)
        unit = FRAGMENT * group.size
        self._hidden = whole_number("AllGather: hidden", hidden, unit, _MOST_COLUMNS, unit)
        self._open({"columns": mailbox(1, capacity, hidden)})
        self._publish, self._copy = self._on_transport(
            ("lamport_publish", {"world": group.size, "to": "columns"}),
            ("lamport_copy", {"sources": 1, "sentinel": "half"}),
        )

    def __call__(self, x: Any, out: Any, *, stream: Any = None) -> None:
        self._tokens("x", x, out)
        self._expect_each_token("x", x, self._hidden // self._group.size)
        self._expect_each_token("out", out, self._hidden)
        box, table = self._workspace.tensors["columns"], self._workspace.tables["columns"]
        publish = self._step(self._publish, x=x, mailbox=box, table=table)
        copy = self._step(self._copy, out=out, mailbox=box, ranks=self._group.size)
        self._run([publish, copy], out, stream)

    def _pollers(self) -> list[Poller]:
        return [Poller(self._copy, blocks_for(self.capacity, self._hidden))]


class _Reduction(Operation):
    _CONSUMER: str
    _RELAY_ADDS_RESIDUAL = False

    def __init__(
        self,
        bundle: Bundle,
        group: Group,
        *,
        hidden: int,
        capacity: int,
        one_shot_tokens: int | None = None,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(bundle, group, capacity, **options)
        world, name, plain = group.size, self._name, self._CONSUMER == "lamport_copy"
        unit, most = (FRAGMENT * world, _MOST_COLUMNS) if plain else (BLOCK_COLUMNS, 16384)
        self._hidden = whole_number(f"{name}: hidden", hidden, unit, most, unit)
        limit = _ONE_SHOT_TOKENS[world] if one_shot_tokens is None else one_shot_tokens
        self._limit = min(whole_number(f"{name}: one_shot_tokens", limit, 0, 65535), capacity)
        extra = {"sentinel": "half"} if plain else {}
        regions = {"wholes": mailbox(world, max(self._limit, 1), hidden)}
        wanted: list[tuple[str, dict[str, Any]]] = [
            ("lamport_publish", {"world": world, "to": "everyone"}),
            (self._CONSUMER, {"sources": world, **extra}),
        ]
        if capacity > self._limit:
            self._scatter = self._kernel(
                "lamport_publish", world=world, to="owners", transport="peers"
            )
            regions["shares"] = mailbox(world, capacity, hidden // world)
            regions["sums"] = mailbox(1, capacity, hidden)
            axes = {"world": world, "with_residual": self._RELAY_ADDS_RESIDUAL}
            wanted += [("all_reduce_relay", axes), (self._CONSUMER, {"sources": 1, **extra})]
        self._open(regions, settings=self._limit)
        self._publish, self._consume, *self._second_shot = self._on_transport(*wanted)

    def _reduce(self, x: Any, stream: Any, **rest: Any) -> None:
        out, (boxes, tables) = rest["out"], (self._workspace.tensors, self._workspace.tables)
        if isinstance(x, Routed):
            tokens, given = self._tokens("indices", x.indices, out), x._asdict()
            given["x"] = given.pop("rows")
        else:
            tokens, given = self._tokens("x", x, out), {"x": x}
        self._expect_each_token("x", given["x"], self._hidden)
        self._expect_each_token("out", out, self._hidden)
        steps: list[Step]
        if tokens <= self._limit:
            steps = [
                self._step(self._publish, **given, mailbox=boxes["wholes"], table=tables["wholes"])
            ]
            last, box = self._consume, boxes["wholes"]
        else:
            (relay, last), shares, box = self._second_shot, boxes["shares"], boxes["sums"]
            relayed = {"mailbox": shares, "sums": box, "table": tables["sums"]}
            steps = [
                self._step(self._scatter, **given, mailbox=shares, table=tables["shares"]),
                self._step(relay, like=out, residual=rest.pop("residual", None), **relayed),
            ]
        steps.append(self._step(last, **rest, mailbox=box, ranks=self._group.size))
        self._run(steps, out, stream)

    def _pollers(self) -> list[Poller]:
        cluster = 1 if self._CONSUMER == "lamport_copy" else blocks_for(1, self._hidden)
        found = [Poller(self._consume, blocks_for(self._limit, self._hidden), cluster, self._limit)]
        if self._second_shot:
            (relay, finish), blocks = self._second_shot, blocks_for(self.capacity, self._hidden)
            found.append(Poller(relay, blocks_for(self.capacity, self._hidden // self._group.size)))
            found.append(Poller(finish, blocks, cluster, self.capacity))
        return found


class AllReduce(_Reduction):
    """The sum over the ranks."""

    _CONSUMER = "lamport_copy"

    def __call__(self, x: Any, out: Any, *, stream: Any = None) -> None:
        self._reduce(x, stream, out=out)


class AllReduceNorm(_Reduction):
    """The sum over the ranks plus a residual, and its RMSNorm."""

    _CONSUMER = "all_reduce_norm"
    _RELAY_ADDS_RESIDUAL = True

    def __call__(
        self,
        x: Any,
        weight: Any,
        out: Any,
        residual: Any,
        residual_out: Any,
        eps: float = 1e-6,
        weight_offset: float = 0.0,
        *,
        stream: Any = None,
    ) -> None:
        norm = {"weight": weight, "out": out, "eps": eps, "weight_offset": weight_offset}
        self._reduce(x, stream, residual=residual, residual_out=residual_out, **norm)


class AllReduceMix(_Reduction):
    """The sum over the ranks mixed into four residual streams, and the RMSNorm of their blend."""

    _CONSUMER = "all_reduce_mix"

    def __call__(
        self,
        x: Any,
        weight: Any,
        out: Any,
        streams: Any,
        streams_out: Any,
        post: Any,
        comb: Any,
        pre: Any,
        eps: float = 1e-6,
        *,
        stream: Any = None,
    ) -> None:
        mix = {
            "streams": streams,
            "streams_out": streams_out,
            "post": post,
            "comb": comb,
            "pre": pre,
        }
        self._reduce(x, stream, weight=weight, out=out, eps=eps, **mix)
