"""Turns a point that the search found into a call that a person can read and repeat."""

import copy
from collections.abc import Callable, Collection, Iterator
from typing import Any

from runtime._formats.device import FACTS, Device
from runtime._formats.family import Family
from runtime._formats.index import Interface
from runtime._formats.schema import to_data

from .any_call import Point
from .trial import Witness

_USUAL_FACTS = {"sm_count": 132, "l2_bytes": 50 << 20}  # for those that the point leaves open


def facts_read(family: Family) -> set[str]:
    """The facts that a description of a GPU must have for this kernel."""
    names: set[str] = set()
    for variant in family.variants():
        names.update(variant.entry.assumes, (fact.name for fact in variant.plan.signature.facts))
    return {name if name in FACTS else "sm_count" for name in names}


def described_device(device: Device, point: Point, needed: Collection[str]) -> dict[str, Any]:
    described: dict[str, Any] = {"target": "sm_{}{}".format(*device.capability)}
    if device.name:
        described["name"] = device.name
    for fact, usual in _USUAL_FACTS.items():
        if fact in needed:
            described[fact] = point.get(f"device.{fact}(0)", usual)
    for size in range(1, device.max_cluster + 1):
        if count := point.get(f"device.active_clusters({size})"):
            described.setdefault("active_clusters", {})[size] = count
    return described


def described_call(
    family: Family, select: dict[str, Any], leaves: dict[str, Any]
) -> dict[str, Any]:
    """It names every argument in order, with null for those that are absent."""
    args = {}
    for argument in family.interface.arguments:
        items = [to_data(leaves[leaf]) for leaf in argument.leaves if leaf in leaves]
        is_list = argument.items is not None and (items or not argument.optional)
        args[argument.name] = items if is_list else next(iter(items), None)
    return {"kernel": family.name, **({"select": select} if select else {}), "args": args}


def other_forms(witness: Witness, interface: Interface) -> Iterator[Witness]:
    """The same call without its outputs, and with one more leading axis on each tensor in turn."""

    def changed(args: dict[str, Any]) -> Witness:
        return witness._replace(call=witness.call | {"args": witness.call["args"] | args})

    def deeper(tensor: Any) -> Any:
        if not isinstance(tensor, dict):
            return tensor and list(map(deeper, tensor))
        return tensor | {key: [1, *tensor[key]] for key in tensor.keys() & {"shape", "strides"}}

    yield changed({a.name: None for a in interface.arguments if a.kind == "output"})
    for name in (name for group in interface.leading for name in group):
        yield changed({name: deeper(witness.call["args"][name])})


def plainest(witness: Witness, holds: Callable[[Witness], object]) -> Witness:
    """Takes out each detail that it holds without."""
    witness = copy.deepcopy(witness)
    args, device = witness.call["args"], witness.device

    def attempt(holder: dict[str, Any], key: str, *plain: Any) -> None:
        if key in holder:
            before = holder.copy()
            holder.update({key: plain[0]}) if plain else holder.pop(key)
            if not holds(witness):
                holder.clear()
                holder.update(before)

    for name, value in list(args.items()):
        for item in value if isinstance(value, list) else [value]:
            if isinstance(item, dict):
                attempt(item, "strides")
                attempt(item, "align")
        if not (witness.by_position or isinstance(value, (dict, list))):
            attempt(args, name)
    attempt(device, "active_clusters")
    for fact in _USUAL_FACTS.keys() & device.keys():
        attempt(device, fact, _USUAL_FACTS[fact])
    return witness
