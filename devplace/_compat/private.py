"""JAX's private modules, looked up when they are used and not when devplace is imported.

So a name that a new JAX has dropped breaks only the feature that needs it, with a clear error.
"""

import pkgutil
from typing import Any

import jax

TESTED = ("0.10.2", "0.11.2", "0.12.1", "0.12.2")


class Module:
    """Stands for the module at a dotted path."""

    def __init__(self, path: str) -> None:
        vars(self).update(_path=path, _module=None)

    def __setattr__(self, name: str, value: object) -> None:
        getattr(self, name)  # Only what exists is replaced.
        setattr(self._module, name, value)

    def __getattr__(self, name: str) -> Any:
        try:
            vars(self)["_module"] = self._module or pkgutil.resolve_name(self._path)
            return getattr(self._module, name)
        except (ImportError, AttributeError) as cause:
            raise ImportError(
                f"devplace needs {self._path}.{name} for this, which JAX {jax.__version__} does not"
                f" have. It is tested with JAX {', '.join(TESTED)}: install one of those, or a"
                " newer devplace."
            ) from cause


def has(module: Module, name: str) -> bool:
    """Whether the installed JAX has a name that only some of the tested versions have."""
    try:
        getattr(module, name)
    except ImportError:
        return False
    return True


ad = Module("jax._src.interpreters.ad")
array = Module("jax._src.array")
batching = Module("jax._src.interpreters.batching")
callback = Module("jax._src.callback")
checkify = Module("jax._src.checkify")
config = Module("jax._src.config")
core = Module("jax._src.core")
dispatch = Module("jax._src.dispatch")
effects = Module("jax._src.effects")
mlir = Module("jax._src.interpreters.mlir")
source_info = Module("jax._src.source_info_util")
pe = Module("jax._src.interpreters.partial_eval")
discharge = Module("jax._src.state.discharge")
pjit = Module("jax._src.pjit")
pxla = Module("jax._src.interpreters.pxla")
xla_bridge = Module("jax._src.xla_bridge")
xla_client = Module("jax._src.lib.xla_client")
