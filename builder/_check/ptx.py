"""What only the PTX says of a kernel."""

import re

_COMMENT = re.compile(r"//[^\n]*|/\*.*?\*/", re.DOTALL)
_DEFINITION = re.compile(r"\.(?:entry|func)\s+(?:\([^)]*\)\s*)?([\w$]+)")
_CALL = re.compile(r"\bcall(?:\.uni)?\s+(?:\([^)]*\)\s*,\s*)?([\w$]+)")


class Ptx:
    def __init__(self, text: str) -> None:
        _, *parts = _DEFINITION.split(_COMMENT.sub("", text))
        self._bodies: dict[str, str] = {}
        for name, body in zip(parts[::2], parts[1::2], strict=True):
            self._bodies[name] = self._bodies.get(name, "") + body

    def waits(self, kernel: str) -> bool:
        """Whether the kernel, or a function that it calls, has the PDL wait."""
        seen, pending = set(), [kernel]
        while pending:
            if (name := pending.pop()) not in seen:
                seen.add(name)
                body = self._bodies.get(name, "")
                if "griddepcontrol.wait" in body:
                    return True
                pending += _CALL.findall(body)
        return False

    def directive(self, kernel: str, name: str) -> tuple[int, ...]:
        match = re.search(rf"\.{name}\s+(\d+(?:\s*,\s*\d+)*)", self._bodies.get(kernel, ""))
        return tuple(map(int, match[1].split(","))) if match else ()
