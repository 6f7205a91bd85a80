"""Reading JAX's `device_put` equations, which devplace obeys as transfers."""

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


def puts_of(eqn: Eqn) -> list[Put | None]:
    """For each operand of a `device_put`, its move, or None if it names no device."""
    if eqn.primitive.name != "device_put":
        return []
    found: list[Put | None] = []
    fields = (eqn.params[name] for name in ("devices", "srcs", "copy_semantics"))
    for target, source, copy in zip(*fields, strict=True):
        transposed = target is None and copy.name == "ALWAYS_COPY"
        site = _site(source if transposed else target)
        found.append(Put(site, transposed) if site else None)
    return found


def _site(target: object) -> Site | None:
    if isinstance(target, jax.Device):
        return sites.at(target)
    site = sites.of_sharding(target) if isinstance(target, jax.sharding.Sharding) else None
    # A mesh of one device is that device. On the default backend it only says how to shard.
    if site and site.is_mesh and len(site.devices) == 1:
        is_away = site.devices[0].client is not jax.devices()[0].client
        site = sites.at(site.devices[0]) if is_away else None
    return site if site and len(site.devices) == 1 and not (site.is_mesh or site.memory) else None
