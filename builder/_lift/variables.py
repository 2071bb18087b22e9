"""A signature's variables as graph nodes, each knowing what the argument checks guarantee."""

from runtime._formats.dtypes import DTYPES
from runtime._formats.signature import Signature

from .graph import Node, trailing_zeros


def variable_nodes(signature: Signature) -> dict[str, Node]:
    nodes = {name: Node("variable", number=i) for i, name in enumerate(signature.variables)}
    for rule in signature.tensors + signature.pointers:
        nodes[f"{rule.name}.address"].zeros = trailing_zeros(rule.align)
    for scalar in signature.scalars:
        dtype = DTYPES[scalar.dtype]
        nodes[f"{scalar.name}.value"].most = 1 if dtype.name == "bool" else (1 << dtype.bits) - 1
        nodes[f"{scalar.name}.given"].most = 1
    for name, dtype_name in signature.computed:
        nodes[f"{name}.computed"].most = (1 << DTYPES[dtype_name].bits) - 1
    for dim in signature.dims:
        nodes[dim.name].zeros = trailing_zeros(dim.multiple_of)
        if dim.min >= 0:
            nodes[dim.name].most = dim.max
    return nodes
