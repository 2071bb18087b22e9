"""Bundles with plans written by a test, round one real kernel: add_at(out, index, amount)."""

import dataclasses
import struct

from builder._bundle.contents import Contents, Part, read_contents
from builder._spec.bounds import box_of
from runtime._formats.index import Argument, Axis, Entry, Interface
from runtime._formats.plan import Coverage, Param, Plan, Program, Site, read_plan
from runtime._formats.schema import parse_json, to_json
from runtime._formats.signature import Signature
from runtime._formats.store import content_hash
from runtime._formats.targets import find_target

STOP = ("stop", "")


def relabelled(cubin, sm):
    """The same code, with a header that claims another architecture."""
    offset = 49 if cubin[8] >= 8 else 48  # It moved in version 8 of the ABI.
    return cubin[:offset] + bytes([sm]) + cubin[offset + 1 :]


def signature(tensors=(), pointers=(), scalars=(), dims=(), facts=()):
    return Signature(*map(tuple, (tensors, pointers, scalars, dims, facts)), (), "")


def site(word, one, tag=None):
    """Launches one block, with the register `word` as its first parameter."""
    params = [Param(bytes(8), ((0, 8, word),)), Param(bytes(4), ()), Param(bytes(4), ())]
    if tag is not None:
        params[1] = Param(struct.pack("<I", tag), ())
    return Site(0, (one,) * 3, (one,) * 3, one, (), tuple(params))


def digest_program(signature, tag=0):
    """Launches once with a hash of all the variables, and with `tag` as the second parameter."""
    count = len(signature.variables)
    one, factor, total = count, count + 1, count + 2
    code = []
    for variable in range(count):
        code += [("add", "i64", total, total, variable), ("mul", "i64", total, total, factor)]
    code += [("launch", "", 0), STOP]
    return Program(
        count + 3, (1, 0x9E3779B97F4A7C15), tuple(code), (), (site(total, one, tag),), ()
    )


def tag_of(launch):
    return struct.unpack("<I", launch.params[1])[0]


class Crafter:
    def __init__(self, probe_bundle):
        part = next(p for p in read_contents(probe_bundle).parts if p.kernel == "cooperative")
        self.provenance = part.provenance
        self.cubin = part.read("cubins", part.entries[0].cubin)
        (self.function,) = read_plan(parse_json(part.read("plans", part.entries[0].plan))).functions

    def plan(self, signature, host=None, tag=0):
        guard = Program(len(signature.variables), (), (STOP,), (), (), ())
        host = host or digest_program(signature, tag)
        return Plan(signature, guard, host, (self.function,), Coverage(0, 0, 0))

    def part(self, plans, name="k", target="sm_90a", assumes=None, cuda=12):
        """Variant i has the tune axis `index` = i. Every argument is optional."""
        target = find_target(target)
        kinds = {}
        for plan in plans:
            for kind, rules in zip(("inout", "pointer", "scalar"), plan.signature, strict=False):
                kinds |= {rule.name: kind for rule in rules}
        arguments = tuple(Argument(name, kind, True, None) for name, kind in sorted(kinds.items()))
        interface = Interface(arguments, (Axis("index", "tune", None, ()),), "k.yaml", {}, {})
        cubin = relabelled(self.cubin, target.sm)
        files, entries = {content_hash(cubin): cubin}, []
        for index, plan in enumerate(plans):
            files[digest := content_hash(to_json(plan))] = to_json(plan)
            shapes = [term for rule in plan.signature.tensors for term in rule.shape]
            fixed = sum(isinstance(term, int) for term in shapes)
            box = box_of(plan.signature, interface.leaves)
            entry = Entry(
                {"index": index}, index, fixed, box, assumes or {}, digest, content_hash(cubin)
            )
            entries.append(entry)
        provenance = self.provenance._replace(cuda=cuda)
        return Part(name, target, interface, provenance, tuple(entries), lambda _, h: files[h])


def declaring(part, sharing):
    return dataclasses.replace(part, interface=part.interface._replace(sharing=sharing))


def write_bundle(folder, *parts):
    for name, read in Contents(parts).files().items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(read())
    return folder
