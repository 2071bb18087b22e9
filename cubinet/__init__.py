"""The runtime, under a name that no application has taken. It only forwards."""

import importlib
import sys
from typing import TYPE_CHECKING

from ._aliases import RUNTIME, AliasFinder

sys.meta_path.insert(0, AliasFinder())

if TYPE_CHECKING:
    from runtime import *  # noqa: F403
    from runtime import __version__ as __version__
else:
    # Lazily, so that the command can first choose the name under which the runtime is loaded.
    def __getattr__(name: str) -> object:
        if name.startswith("_") and name not in ("__all__", "__version__"):
            raise AttributeError(f"module 'cubinet' has no attribute '{name}'")
        globals()[name] = value = getattr(importlib.import_module(RUNTIME), name)
        return value

    def __dir__() -> list[str]:
        return [*__getattr__("__all__"), "__version__"]
