"""The scratch memory for which the compiler appends parameters to a host function.

The host function is lifted and checked with a marker for each one's address. The plan then says
which parameter of a kernel the marker reached, and the runtime allocates for each launch.
"""

import re
from collections.abc import Sequence
from typing import NamedTuple

from runtime._formats.plan import (
    MAX_WORKSPACE_BYTES,
    PDL,
    Function,
    Param,
    Program,
    Site,
    Workspace,
)

from .llvm_text import NAME, Module
from .llvm_types import Unliftable

_QUERY = "QueryWorkspaceRequirements"
_ALIGNMENT = 256  # of whatever the driver allocates
_FIRST_MARKER, _MARKER_STEP = 0x5753_5043 << 32, 1 << 16
_ELSEWHERE = "uses the compiler's workspace as more than one whole parameter of its kernel"


class Appended(NamedTuple):
    marker: int
    size: int


def appended_workspaces(module: Module) -> list[Appended]:
    """In the order of the host function's last parameters."""
    query = "\n".join(module.body(_QUERY)) if f"@{_QUERY}(" in module.text else ""
    found: list[Appended] = []
    for name in re.findall(rf"call i32 @({NAME})\(", query):
        stored = re.findall(r"store i64 (\S+),", "\n".join(module.body(name.strip('"'))))
        if len(stored) != 2 or not all(map(str.isdigit, stored)):
            raise Unliftable("needs a workspace whose size is known only at run time")
        size, align = map(int, stored)
        if size > MAX_WORKSPACE_BYTES or align > _ALIGNMENT:
            raise Unliftable(f"needs a workspace of {size} bytes, aligned to {align}")
        if size:
            found.append(Appended(_FIRST_MARKER + len(found) * _MARKER_STEP, size))
    return found


def _workspace_of(site: Site, sizes: dict[Param, int]) -> Workspace | None:
    found = [Workspace(i, sizes[param]) for i, param in enumerate(site.params) if param in sizes]
    if len(found) > 1:
        raise Unliftable(_ELSEWHERE)
    return found[0] if found else None


def claim_workspaces(
    program: Program, functions: Sequence[Function], appended: Sequence[Appended]
) -> tuple[Program, tuple[Function, ...]]:
    """The plan's parts with the markers taken out, and each function's workspace put in."""
    if not appended:
        return program, tuple(functions)
    sizes = {Param(marker.to_bytes(8, "little"), ()): size for marker, size in appended}
    workspaces: dict[int, Workspace | None] = {}
    sites = []
    for site in program.sites:
        workspace = _workspace_of(site, sizes)
        if workspaces.setdefault(site.function, workspace) != workspace:
            raise Unliftable(_ELSEWHERE)
        if workspace:
            params = tuple(Param(bytes(8), ()) if p in sizes else p for p in site.params)
            # With PDL it could start while the launch before it still uses the same memory.
            attributes = tuple(each for each in site.attributes if each[0] != PDL)
            site = site._replace(params=params, attributes=attributes)
        sites.append(site)
    left = [param.template for site in sites for param in site.params]
    left += [constant.to_bytes(8, "little") for constant in program.constants]
    if any(_FIRST_MARKER.to_bytes(8, "little")[4:] in content for content in left):
        raise Unliftable(_ELSEWHERE)
    claimed = (f._replace(workspace=workspaces.get(index)) for index, f in enumerate(functions))
    return program._replace(sites=tuple(sites)), tuple(claimed)
