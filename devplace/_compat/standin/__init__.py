"""A stand-in accelerator: a second CPU client that JAX treats as a platform of its own.

The plain stand-in only keeps its arrays and programs apart from the CPU's. With `like="cuda"` or
`like="metal"` it also takes on what makes that backend harder to use than a CPU. `identity` says
what it is called, `compiler` what it can compile, and `link` how the host reaches its memory.
"""

import jax
import jax.extend.backend

from devplace._compat import arrays
from devplace._compat.private import xla_bridge, xla_client
from devplace._compat.standin import compiler, identity
from devplace._compat.standin import link as link
from devplace._compat.standin.identity import NAME as NAME
from devplace._compat.types import Device

LIKES = ("cuda", "metal")
_like: str | None = None


def is_installed() -> bool:
    return identity.client is not None


def is_too_late() -> bool:
    return xla_bridge.backends_are_initialized()


def owns(device: Device) -> bool:
    return arrays.lowering_platform(device) == NAME


def like() -> str | None:
    """The backend that the stand-in imitates, if any."""
    return _like


def has_callbacks() -> bool:
    """Whether the stand-in's programs can call back to the host."""
    return _like != "metal"


def install(devices: int, like: str | None = None) -> None:
    global _like
    # CUDA issues a program's kernels, and each trip of its loops, from the calling thread.
    client = xla_client.make_cpu_client(num_devices=devices, asynchronous=like != "cuda")
    jax.extend.backend.register_backend_factory(NAME, lambda: client)
    jax.config.update("jax_platforms", f"{NAME},cpu")
    _like = like
    identity.adopt(client)
    if like is None:
        compiler.borrow_lowerings(without=compiler.MISSING_ON_CUDA)
        compiler.borrow_callbacks(lambda callback: callback)
    elif like == "cuda":
        identity.report_as("gpu")
        identity.answer_to("cuda")
        compiler.borrow_lowerings(without=compiler.MISSING_ON_CUDA)
        compiler.borrow_callbacks(link.guarded)
        compiler.round_products_as_tf32()
        link.separate_memory()
    else:
        identity.report_as("METAL")
        compiler.borrow_lowerings(without=compiler.MISSING_ON_METAL)
        compiler.reject_what_metal_lacks()
        link.separate_memory()
        link.refuse_wide_dtypes()
