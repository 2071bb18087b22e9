"""Reads and writes sizes, and finds what is largest in a bundle."""

import argparse
import re
from collections import Counter
from fractions import Fraction

from runtime._formats.family import Family
from runtime._formats.store import Store

_SIZE = re.compile(r"(\d{1,18}(?:\.\d{1,18})?) ?(?:([kmgt])(i?))?b?", re.ASCII)
_TO_SHOW = 5


def parse_size(text: str) -> int:
    if match := _SIZE.fullmatch(text.strip().lower()):
        power = " kmgt".index(match[2] or " ")
        if size := int(Fraction(match[1]) * (1024 if match[3] else 1000) ** power):
            return size
    raise argparse.ArgumentTypeError(f"expected a size such as 5000, 100MB or 2GiB, got '{text}'")


def spelt_size(size: int) -> str:
    for unit, scale in (("GB", 10**9), ("MB", 10**6), ("kB", 10**3)):
        if size >= scale:
            return f"{size / scale:.1f} {unit}"
    return f"{size} bytes"


def largest(store: Store) -> list[str]:
    """Lines that name the kernels and the variants with the most bytes of cubins and plans."""
    kernels: Counter[str] = Counter()
    variants: Counter[str] = Counter()
    for name in store.manifest.kernels:
        counted = set()
        for variant in Family(store, name).variants():
            for place in (("cubins", variant.entry.cubin), ("plans", variant.entry.plan)):
                size = len(store.read(*place))
                variants[str(variant)] += size
                if (variant.target, place) not in counted:
                    counted.add((variant.target, place))
                    kernels[f"{name} for {variant.target}"] += size
    lines = []
    for title, sizes in (("kernels", kernels), ("variants", variants)):
        lines.append(f"The largest {title}, before compression:")
        lines += [f"{spelt_size(size):>12}  {what}" for what, size in sizes.most_common(_TO_SHOW)]
    return lines
