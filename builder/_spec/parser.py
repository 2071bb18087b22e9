"""Turns one YAML document into a Spec."""

import glob
import graphlib
import os
from collections.abc import Collection, Sequence
from dataclasses import replace

from runtime._formats.device import FACTS
from runtime._formats.interpreter import MAX_CLUSTER
from runtime._formats.targets import Target, known_target

from .args import read_args, scalar_names
from .axes import check_name, read_axis, read_default
from .captured import read_captured
from .expressions import Scope
from .formulas import Formula, read_formula, read_reference, read_text
from .model import ArgSpec, AxisSpec, DimSpec, Spec, walk_args
from .scope import MAX_FACT
from .values import ACTIVE_CLUSTERS
from .yaml_nodes import Node

REQUIRED_KEYS = ("name", "entry", "targets", "args")
KEYS = (
    *REQUIRED_KEYS,
    *("matrix", "tune", "defaults", "let", "where", "default_build", "init", "dims", "when"),
    *("options", "env", "device", "inputs", "import_roots", "pdl_without_wait"),
    *("captured", "description"),
)
DIM_KEYS = ("min", "max", "multiple_of", "bits", "leading")
MAX_AXES = 64
MAX_LET_CHAIN = 32
MAX_LIST_ITEMS = 128  # in a list of conditions or options


def _read_targets(node: Node) -> tuple[Target, ...]:
    targets = []
    for item in node.as_list():
        try:
            targets.append(known_target(item.as_text("a target such as sm_90a")))
        except ValueError as error:
            hint = f" Write a list: [{item.text}]." if "," in item.text else ""
            raise item.location.error(f"{error}{hint}") from None
    if not targets:
        raise node.location.error("expected at least one target, such as sm_90a.")
    return tuple(dict.fromkeys(targets))


def _read_setting(node: Node, known: Collection[str]) -> Formula:
    """An option or an environment variable: literal text, or `{value: expression}`."""
    if isinstance(node.value, dict):
        keys = node.as_mapping(("value", "text"))
        if len(keys) != 1:
            raise node.expected("text, or {value: expression}")
        return read_formula(keys.get("value", node), known)
    text = read_text(node)
    return Formula(node.location, text, frozenset(), lambda scope: text)


def _read_input(node: Node) -> str:
    """One that names nothing is a slip, which would leave the real input out of the cache's key."""
    pattern = node.as_text("a file, a folder or a glob")
    folder = node.location.path.parent.resolve()
    patterns = (pattern, glob.escape(pattern)) if pattern and "\0" not in pattern else ()
    if not any(next(glob.iglob(p, root_dir=folder, recursive=True), None) for p in patterns):
        raise node.location.error(
            f"expected a file, a folder or a glob, and {pattern!r} names nothing in {folder}. "
            "For a file that may be missing, name its folder."
        )
    return pattern


def _read_import_root(node: Node) -> str:
    root = node.as_text("a folder")
    folder = node.location.path.parent.resolve()
    if os.path.isabs(root):
        hint = f" Write {os.path.relpath(root, folder)}, so that the project can move."
        raise node.expected("a folder relative to the spec", hint)
    if not os.path.isdir(path := os.path.normpath(folder / root)):
        raise node.expected("a folder relative to the spec", f" There is none at {path!r}.")
    return os.path.normpath(root)


def _read_active_clusters(node: Node, known: Collection[str]) -> Formula:
    """It gives a count for each size that a variant assumes."""
    if not isinstance(node.value, dict):
        raise node.expected("a count for each cluster size, such as {2: 66}")
    counts = {}
    for size, item in node.as_mapping().items():
        if size not in map(str, range(1, MAX_CLUSTER + 1)):
            raise item.location.error(f"expected a cluster size from 1 to {MAX_CLUSTER}.")
        counts[int(size)] = read_formula(item, known)

    def evaluate(scope: Scope) -> dict[int, int]:
        assumed = (size for size in sorted(counts) if counts[size](scope) is not None)
        return {size: counts[size].integer(scope, 1, MAX_FACT) for size in assumed}

    names = frozenset(name for count in counts.values() for name in count.names)
    return Formula(node.location, "active_clusters", names, evaluate)


def _read_dim(node: Node, known: Collection[str]) -> DimSpec:
    keys = dict(node.as_mapping(DIM_KEYS))
    if (leading := keys.pop("leading", None)) and type(leading.value) is not bool:
        raise leading.expected("true or false", " It is the same for every variant.")
    formulas = {key: read_formula(item, known) for key, item in keys.items()}
    return DimSpec(node.location, formulas, bool(leading and leading.value))


def _check_lets(lets: dict[str, Formula]) -> None:
    uses = {name: formula.names & lets.keys() for name, formula in lets.items()}
    chain: dict[str, int] = {}
    try:
        for name in graphlib.TopologicalSorter(uses).static_order():
            chain[name] = 1 + max((chain[used] for used in uses[name]), default=0)
            if chain[name] > MAX_LET_CHAIN:
                raise lets[name].location.error(
                    f"expected a chain of at most {MAX_LET_CHAIN} names."
                )
    except graphlib.CycleError as error:
        cycle = error.args[1]
        raise lets[cycle[0]].location.error(f"defined by itself: {' -> '.join(cycle)}.") from None


class _Document:
    def __init__(self, node: Node) -> None:
        if isinstance(node.value, dict):  # `x-` keys hold anchors, and mean nothing here.
            node = replace(node, value={k: v for k, v in node.value.items() if k[:2] != "x-"})
        self.keys = node.as_mapping(KEYS)
        for key in REQUIRED_KEYS:
            if key not in self.keys:
                raise node.location.error(
                    f"{key}: this key is missing; expected {', '.join(REQUIRED_KEYS)}."
                )
        self._declared: dict[str, Node] = {}

    def section(self, key: str, keys: Collection[str] | None = None) -> dict[str, Node]:
        return self.keys[key].as_mapping(keys) if key in self.keys else {}

    def items(self, key: str) -> list[Node]:
        items = self.keys[key].as_list() if key in self.keys else []
        if len(items) > MAX_LIST_ITEMS:
            raise items[MAX_LIST_ITEMS].location.error(f"expected at most {MAX_LIST_ITEMS} items.")
        return items

    def declarations(self, key: str) -> dict[str, Node]:
        """A section whose keys become names in expressions."""
        section = self.section(key)
        for name, node in section.items():
            check_name(name, node)
            if (first := self._declared.setdefault(name, node).location) != node.location:
                raise node.location.error(f"already declared as {first.key} on line {first.line}.")
        return section

    def lines(self) -> dict[str, int]:
        nodes = [*self.keys.values(), *self._declared.values()]
        return {node.location.key: node.location.line for node in nodes}


def _read_axes(document: _Document, warnings: list[str]) -> dict[str, AxisSpec]:
    axes = {
        name: read_axis(name, node, section == "tune", warnings)
        for section in ("matrix", "tune")
        for name, node in document.declarations(section).items()
    }
    if len(axes) > MAX_AXES:
        raise list(axes.values())[-1].location.error(f"expected at most {MAX_AXES} axes.")
    return axes


def _conditions(items: Sequence[Node], known: Collection[str]) -> tuple[Formula, ...]:
    for item in items:
        if type(item.value) is int:
            raise item.expected(
                "a condition", " A comma starts the next item, so write 50257 and not 50,257."
            )
    return tuple(read_formula(item, known) for item in items)


def _check_unambiguous(
    when: Sequence[Formula], args: tuple[ArgSpec, ...], fixed: Collection[str]
) -> None:
    for arg, _ in walk_args(args):
        if arg.kind == "scalar" and arg.from_caller and arg.name in fixed:
            for formula in (formula for formula in when if arg.name in formula.names):
                raise formula.location.error(
                    f"'{arg.name}' is both a build-time value and the scalar on line "
                    f"{arg.location.line}. Rename the scalar, and bind it with "
                    f"`param: {arg.param}`."
                )


def parse_spec(node: Node, sha256: str) -> Spec:
    document = _Document(node)
    keys = document.keys
    name = keys["name"].as_text("the kernel's name")
    word = "_" + name.replace("-", "_").replace(".", "_")
    if not word.isidentifier() or name[0] in "-." or len(name) > 100:
        raise keys["name"].expected(
            "a name of up to 100 letters, digits, '_', '-' and '.', with no spaces"
        )
    warnings: list[str] = []
    axes = _read_axes(document, warnings)
    let_nodes, dim_nodes = document.declarations("let"), document.declarations("dims")
    device_nodes = dict(document.section("device", (*FACTS, "active_clusters")))
    clusters = device_nodes.pop("active_clusters", None)
    early = list(dict.fromkeys([*axes, *let_nodes, "target", "sm", *device_nodes]))
    late = list(dict.fromkeys([*early, *dim_nodes, *scalar_names(keys["args"]), *FACTS]))

    def formulas(nodes: dict[str, Node]) -> dict[str, Formula]:
        return {key: read_formula(item, early) for key, item in nodes.items()}

    lets, device = formulas(let_nodes), formulas(device_nodes)
    if clusters:
        device[ACTIVE_CLUSTERS] = _read_active_clusters(clusters, early)
    _check_lets({**{fact: f for fact, f in device.items() if fact not in axes}, **lets})
    args = read_args(keys["args"], late)
    when = _conditions(document.items("when"), late)
    _check_unambiguous(when, args, early)
    waiver = keys.get("pdl_without_wait")
    return Spec(
        name=name,
        location=keys["name"].location,
        folder=node.location.path.parent.resolve(),
        sha256=sha256,
        lines=document.lines() | {f"args.{a.name}": a.location.line for a, _ in walk_args(args)},
        entry=read_reference(keys["entry"]),
        targets=_read_targets(keys["targets"]),
        axes=tuple(axes.values()),
        defaults={
            axis: read_default(axes[axis], item)
            for axis, item in document.section("defaults", axes).items()
        },
        lets=lets,
        where=_conditions(document.items("where"), early),
        default_build=_conditions(document.items("default_build"), early),
        init=formulas(document.section("init")) if "init" in keys else None,
        dims={dim: _read_dim(item, early) for dim, item in dim_nodes.items()},
        args=args,
        when=when,
        options=tuple(_read_setting(item, early) for item in document.items("options")),
        env={key: _read_setting(item, early) for key, item in document.section("env").items()},
        device=device,
        inputs=tuple(map(_read_input, document.items("inputs"))) if "inputs" in keys else None,
        import_roots=tuple(map(_read_import_root, document.items("import_roots"))),
        pdl_without_wait=read_formula(waiver, early) if waiver else None,
        warnings=tuple(warnings),
        captured=read_captured(keys["captured"]) if "captured" in keys else None,
    )
