"""What the stand-in says that it is.

A real backend has two names. JAX picks lowering rules by one (`"cuda"`), and devices show users
the other (`"gpu"`). For the stand-in the first is always `NAME`.
"""

from typing import Any

import jax
from jax.interpreters.xla import Backend

from devplace._compat import arrays
from devplace._compat.private import xla_bridge

NAME = "sim"
client: Any = None
"""The stand-in's client, once there is one."""


def adopt(standin: Any) -> None:
    """Have JAX lower for this CPU client as for the platform `NAME`."""
    global client
    client = standin
    _override_on_client("_raw_platform", NAME)


def report_as(platform: str) -> None:
    """Show users this platform, and make it a name that finds the stand-in."""
    _override_on_client("platform", platform)
    real = vars(jax.Device)["platform"]
    jax.Device.platform = property(
        lambda device: platform if device.client is client else real.__get__(device)
    )
    # Adding NAME to JAX's aliases of "gpu" would also give it the lowering rules of real GPUs.
    canonicalize = xla_bridge.canonicalize_platform
    xla_bridge.canonicalize_platform = lambda name: NAME if name == platform else canonicalize(name)


def answer_to(name: str) -> None:
    """Have `jax.devices(name)` find the stand-in. Lowering for that platform stays as it is."""
    find = xla_bridge._get_backend_uncached
    xla_bridge._get_backend_uncached = lambda asked=None: find(NAME if asked == name else asked)


def holds(x: object) -> bool:
    """Whether a value is an array in the stand-in's memory."""
    return isinstance(x, jax.Array) and arrays.devices_in_order(x.sharding)[0].client is client


def _override_on_client(attribute: str, value: str) -> None:
    real = vars(Backend)[attribute]
    override = property(lambda self: value if self is client else real.__get__(self))
    setattr(Backend, attribute, override)
