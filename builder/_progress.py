"""Shows a build's progress on standard error: a bar on a terminal, plain lines elsewhere."""

import sys
from typing import Any

from runtime._console import say, visible


class Progress:
    def __init__(self, total: int) -> None:
        self._total = total
        self._done = 0
        self._bar: Any = None
        if total and sys.stderr.isatty():
            from tqdm import tqdm  # Only a terminal pays for this import.

            # The bar draws itself with control codes, which `sys.stderr` would spell out.
            self._bar = tqdm(
                total=total, unit="variant", leave=False, dynamic_ncols=True, file=sys.__stderr__
            )

    def advance(self, label: str, failed: bool) -> None:
        self._done += 1
        line = f"[{self._done}/{self._total}] {'FAILED' if failed else 'built'} {label}"
        if self._bar is None:
            say(line)
            return
        if failed:
            self._bar.write(visible(line), file=sys.__stderr__)
        self._bar.set_postfix_str(visible(label), refresh=False)
        self._bar.update()

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
