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

Need = tuple[int, ...]  # a size and an alignment
_QUERY, _KERNEL_QUERY = "QueryWorkspaceRequirements", "queryDeviceWorkspace"
_ALIGNMENT = 256  # of whatever the driver allocates
_FIRST_MARKER, _MARKER_STEP = 0x5753_5043 << 32, 1 << 16
_ELSEWHERE = "uses the compiler's workspace as more than one whole parameter of its kernel"


class Appended(NamedTuple):
    marker: int
    size: int


def _requirement(module: Module, query: str) -> Need:
    stored = re.findall(r"store i64 (\S+),", "\n".join(module.body(query.strip('"'))))
    if len(stored) != 2 or not all(map(str.isdigit, stored)):
        raise Unliftable("needs a workspace whose size is known only at run time")
    return int(stored[0]), int(stored[1])


def _entry_requirements(module: Module) -> list[Need]:
    query = "\n".join(module.body(_QUERY)) if f"@{_QUERY}(" in module.text else ""
    return [_requirement(module, name) for name in re.findall(rf"call i32 @({NAME})\(", query)]


def appended_workspaces(module: Module) -> list[Appended]:
    """In the order of the host function's last parameters."""
    found: list[Appended] = []
    for size, align in _entry_requirements(module):
        if size > MAX_WORKSPACE_BYTES or align > _ALIGNMENT:
            raise Unliftable(f"needs a workspace of {size} bytes, aligned to {align}")
        if size:
            found.append(Appended(_FIRST_MARKER + len(found) * _MARKER_STEP, size))
    return found


def workspace_answers(module: Module, python_names: dict[str, str]) -> dict[str, tuple[Need, ...]]:
    """What the DSL's queries would tell a program, of the entry and of each kernel.

    A kernel that was traced twice, with different needs, has no answer.
    """
    needs: dict[str, set[Need]] = {}
    for symbol, name in python_names.items():
        if (query := f"{symbol}_{_KERNEL_QUERY}") in module.text:
            needs.setdefault(f"kernel {name}", set()).add(_requirement(module, query))
    answers = {name: tuple(found) for name, found in needs.items() if len(found) == 1}
    if f"@{_QUERY}(" in module.text:
        answers["entry"] = tuple(_entry_requirements(module))
    return answers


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
