"""The figure of docs/benchmarks.md: each panel is a speed over quack's, in bf16."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure

from benchmarks.kernel_cases import GENERAL, ROW_KERNELS
from benchmarks.results import OURS, Result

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
    rows = sorted({result.sizes[0] for result in results})
    for kernel in ROW_KERNELS:
        own = [result for result in results if result.kernel == kernel]
        least = [min(r.speed_over("quack") for r in own if r.sizes[0] == m) for m in rows]
        axes.plot(rows, least, label=kernel, linewidth=1, marker=".")
    axes.legend(ncols=3)
    axes.set(title="decoding, at the least favourable width", xlabel="M", ylabel="over quack")


def draw(found: dict[str, list[Result]], gpu: str, path: Path) -> None:
    found = {name: [r for r in results if r.dtype == "bf16"] for name, results in found.items()}
    figure = Figure(figsize=(12, 10), layout="constrained")
    panels = list(figure.subplot_mosaic("ABC;DEF;GGG").values())
    for axes, kernel in zip(panels, ROW_KERNELS, strict=False):
        _large(axes, kernel, found["large"])
    _decode(panels[6], found["decode"])
    for axes in panels:
        axes.axhline(1, color="black", linewidth=0.6)
    panels[0].legend()
    figure.suptitle(f"Speed in bf16 on one {gpu}. Above the line is faster than quack.")
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "cubinet"}):
        figure.savefig(path, metadata={"Date": None, "Creator": None})
