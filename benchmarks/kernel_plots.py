"""The figure of docs/benchmarks.md: each panel is a speed over a peer's, in bf16."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure

from benchmarks.kernel_cases import DECODE_ROWS, GENERAL, OURS, ROW_KERNELS, Result

_STYLES = {
    OURS: {"color": "#0b6e4f", "marker": "o", "markersize": 3},
    GENERAL: {"color": "#6bbf9a", "marker": ".", "linewidth": 1},
    "copy": {"color": "#888888", "linestyle": "--", "linewidth": 1},
}


def _large(axes: Any, kernel: str, results: Sequence[Result]) -> None:
    chosen = sorted((r for r in results if r.kernel == kernel), key=lambda r: r.sizes[1])
    for name, style in _STYLES.items():
        speeds = [result.speed_over("quack", name) for result in chosen]
        axes.plot([result.sizes[1] for result in chosen], speeds, label=name, **style)
    axes.set_xscale("log", base=2)
    axes.set(title=f"{kernel}, 256 MiB", xlabel="width", ylabel="over quack", ylim=(0.85, 1.35))


def _decode(axes: Any, results: Sequence[Result]) -> None:
    for kernel in ROW_KERNELS:
        own = [result for result in results if result.kernel == kernel]
        least = [min(r.speed_over("quack") for r in own if r.sizes[0] == m) for m in DECODE_ROWS]
        axes.plot(DECODE_ROWS, least, label=kernel, linewidth=1)
    axes.legend(fontsize=6, ncols=2)
    axes.set(title="decoding, at the least favourable width", xlabel="M", ylabel="over quack")


def _bars(axes: Any, results: Sequence[Result], peer: str, title: str) -> None:
    labels = ["x".join(map(str, result.sizes)) for result in results]
    axes.bar(labels, [result.speed_over(peer) for result in results], color=_STYLES[OURS]["color"])
    axes.set_xticks(range(len(labels)), labels, rotation=60, ha="right", fontsize=6)
    axes.set(title=title, ylabel=f"over {peer}")


def draw(found: dict[str, list[Result]], gpu: str, path: Path) -> None:
    found = {name: [r for r in results if r.dtype == "bf16"] for name, results in found.items()}
    figure = Figure(figsize=(12, 10), layout="constrained")
    panels = figure.subplots(3, 3).flatten()
    for axes, kernel in zip(panels, ROW_KERNELS, strict=False):
        _large(axes, kernel, found["large"])
    _decode(panels[6], found["decode"])
    _bars(panels[7], found["gemm"], "cuBLAS", "gemm, M x N x K")
    _bars(panels[8], found["grouped"], "torch", "grouped_gemm, groups x M x N x K")
    for axes in panels:
        axes.axhline(1, color="black", linewidth=0.6)
    panels[0].legend()
    figure.suptitle(f"Speed in bf16 on one {gpu}. Above the line is faster than the peer.")
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "cubinet"}):
        figure.savefig(path, metadata={"Date": None, "Creator": None})
