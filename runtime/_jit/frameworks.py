"""The settings of torch that a trace may ask for. Nothing else inside torch is compared."""

import operator
import sys

# By the name that would appear in the traced code.
SETTINGS = {
    "are_deterministic_algorithms_enabled": "are_deterministic_algorithms_enabled",
    "get_default_dtype": "get_default_dtype",
    "get_float32_matmul_precision": "get_float32_matmul_precision",
    "allow_tf32": "backends.cuda.matmul.allow_tf32",
    "is_grad_enabled": "is_grad_enabled",
    "is_inference_mode_enabled": "is_inference_mode_enabled",
    "is_autocast_enabled": "is_autocast_enabled",
    "is_compiling": "compiler.is_compiling",
    "is_initialized": "distributed.is_initialized",
}


def setting(name: str) -> str:
    if "torch" not in sys.modules:
        return "no torch"
    found = operator.attrgetter(SETTINGS[name])(sys.modules["torch"])
    return repr(found() if callable(found) else found)
