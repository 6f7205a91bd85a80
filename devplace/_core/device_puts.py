"""Reading JAX's `device_put` equations, which devplace obeys as transfers.

jax.device_put(x, cpu)                          # A transfer to the CPU.
jax.device_put(x, NamedSharding(cpus, rows))    # One to that mesh, split as it says.
"""

from typing import NamedTuple

import jax

from devplace._compat.types import Eqn
from devplace._core import sites
from devplace._core.sites import Site


class Put(NamedTuple):
    """The move of one operand."""

    site: Site
    transposed: bool
    """JAX's transpose of a move names only the site that the cotangent leaves."""
    spec: jax.P | None
    """How to split the value, if the site is a mesh."""


def puts_of(eqn: Eqn) -> list[Put | None]:
    """For each operand of a `device_put`, its move, or None if it names no device."""
    if eqn.primitive.name != "device_put":
        return []
    found: list[Put | None] = []
    fields = (eqn.params[name] for name in ("devices", "srcs", "copy_semantics"))
    for target, source, copy in zip(*fields, strict=True):
        transposed = target is None and copy.name == "ALWAYS_COPY"
        place = source if transposed else target
        site = _site(place)
        spec = place.spec if site and site.is_mesh else None
        found.append(Put(site, transposed, spec) if site else None)
    return found


def _site(target: object) -> Site | None:
    if isinstance(target, jax.Device):
        return sites.at(target)
    if not isinstance(target, jax.sharding.Sharding):
        return None
    site, first = sites.of_sharding(target), jax.devices()[0]
    if not site.is_mesh:
        return site if site.devices and not site.memory else None
    # On the default backend a mesh of one device, or one around the first, only says how to shard.
    if len(site.devices) == 1:
        return sites.at(site.devices[0]) if site.devices[0].client is not first.client else None
    is_plain = isinstance(target, jax.NamedSharding) and target.memory_kind in (None, "device")
    return site if is_plain and first not in site.devices else None
