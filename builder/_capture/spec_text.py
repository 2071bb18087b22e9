"""Turns the record of one compile into the YAML of a spec."""

import json
from typing import Any

import yaml

from runtime._jit.startup import CACHE_SWITCHES

_HEADER = """\
# Written by `cubinet capture`. It does not know which tensors the kernel writes, so it calls them
# all `input`. Change those to `output` or `inout` before you make it a torch operator.
"""
# The builder sets these, or takes them from its own machine.
_NOT_FOR_A_SPEC = (
    *("CUTE_DSL_ARCH", "CUTE_DSL_ENABLE_TVM_FFI", "CUDA_VISIBLE_DEVICES", "PYTHONPATH", "PATH"),
    *("PYTHONHOME", "HOME", "USER", "TMPDIR", "LD_LIBRARY_PATH"),
)
_SHORT = 80  # A value with no more characters than this is written on one line.


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_data(self, data: Any) -> Any:
        node = super().represent_data(data)
        if isinstance(node, yaml.CollectionNode):
            node.flow_style = len(json.dumps(data)) <= _SHORT
        elif isinstance(node, yaml.ScalarNode) and "\n" in node.value:
            node.style = "|"
        return node


def _localised(node: Any, record: dict[str, Any]) -> Any:
    """With files in place of modules that no import finds, and sources in place of hashes."""
    if isinstance(node, list):
        return [_localised(item, record) for item in node]
    if not isinstance(node, dict):
        return node
    result = {}
    for key, item in node.items():
        if key in ("import", "call", "struct") and isinstance(item, str) and ":" in item:
            module, _, name = item.partition(":")
            result[key] = f"{record['files'].get(module, module)}:{name}"
        elif key == "text" and isinstance(item, str):
            result[key] = record["sources"].get(item, item)
        else:
            result[key] = _localised(item, record)
    return result


def spec_text(record: dict[str, Any]) -> str:
    description = record["description"]
    init = dict(description["init"])
    if record["imports"]:
        init["after"] = [{"import": f"{module}:__name__"} for module in record["imports"]]
    variables = {**record["env"], **description["env"]}
    main = record["files"].get("__main__")
    spec = {
        "name": record["name"],
        "description": f"Captured from {record['site']}.",
        "entry": "builder.restore:entry",
        "targets": [description["target"]],
        "import_roots": record["roots"],
        "init": _localised(init, record),
        "dims": description["dims"],
        "args": _localised(description["args"], record),
        "options": description["options"],
        "env": {k: v for k, v in sorted(variables.items()) if k not in _NOT_FOR_A_SPEC},
        "pdl_without_wait": True,  # The program runs the kernel as it is.
        "captured": {
            "trace": record["trace"],
            "dsl": record["dsl"],
            **({"script": main} if main else {}),
            "changed": record["changed"],
            "device": record["device"],
            "active_clusters": record["clusters"],
            "key": json.dumps(description),
        },
    }
    spec["env"] = {k: v for k, v in spec["env"].items() if k not in CACHE_SWITCHES}
    spec = {key: value for key, value in spec.items() if value or key == "args"}
    return _HEADER + yaml.dump(spec, Dumper=_Dumper, sort_keys=False, width=100)
