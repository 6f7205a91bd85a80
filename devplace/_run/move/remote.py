"""Plans that use another process's device.

Every process follows the whole plan. It skips the segments that are not its own, holds empty
handles for their results, and takes part in each transfer through `jax.device_put`.
"""

import hashlib
from collections.abc import Callable, Iterable, Sequence

import jax

from devplace._compat import arrays, sharding, traces
from devplace._compat.types import Array, Aval
from devplace._core import avals
from devplace._core.codec import codec_for
from devplace._core.errors import error
from devplace._core.sites import HOST, Location, Site
from devplace._split.cut.steps import Repeat, Switch, walk
from devplace._split.plan import Plan

PATIENCE_SECONDS = 300.0


def handle(aval: Aval, site: Site) -> Array:
    """What this process holds in place of an array that another process has."""
    codec, target = codec_for(aval), arrays.sharding_on(site.devices[0])
    return codec.from_data(sharding.elsewhere(avals.unsharded(codec.data_type), target))


def send(destination: Site) -> Callable[[Array], Array]:
    """A function that moves an array between processes, within one backend."""
    target = arrays.sharding_on(destination.devices[0])

    def move(x: Array) -> Array:
        # A process that ran ahead could start a collective in front of the segment that makes
        # this array, while its peer waits for the array before it joins that collective.
        x.block_until_ready()
        try:
            with traces.ambient_mesh(None), jax.enable_x64(True):
                return jax.device_put(x if x.committed else arrays.alias(x, True), target)
        except ValueError as cause:
            if "jax_cross_host_transfer_socket_address" not in str(cause):
                raise
            raise error(
                f"moving an array to {destination.name} crosses processes, which is switched"
                " off. In every process, before jax.distributed.initialize, set"
                ' jax.config.update("jax_cross_host_transfer_socket_address", "HOST:PORT").'
            ) from cause

    return move


def as_all_see(
    locations: Sequence[Location], home: Location, targets: Iterable[Site]
) -> Sequence[Location]:
    """Each process has its own copy of an uncommitted argument, so for all it is host data."""
    if not any(site.is_remote for site in (home.site, *targets)):
        return locations
    return [at if at.committed else Location(HOST) for at in locations]


def is_shared(plan: Plan) -> bool:
    """Whether other processes take part. Its results are then committed, as their handles are."""
    return any(slot.site.is_remote for slot in plan.slots)


def agree(plan: Plan) -> None:
    """Make sure that the processes in a plan all have it, since otherwise they would hang."""
    if not is_shared(plan):
        return
    sites = {slot.site for slot in plan.slots} - {HOST}
    other = min(site.name for site in sites if site.is_remote)
    if not plan.home.committed or any(site.is_mesh for site in sites):
        raise error(
            f"this program uses {other}, so all processes must give it the same single device as"
            " its home. Pass one from jax.devices() as devplace.jit(..., device=...), and no"
            " sharded arguments."
        )
    owners = {d.process_index for site in sites for d in site.devices}
    if len(owners) == 1:
        return
    for step in walk(plan.main.steps):
        if isinstance(step, Switch) or (isinstance(step, Repeat) and step.length is None):
            raise error(
                f"a while_loop or cond across devices cannot be in a program that uses {other}:"
                " only one process could read its condition. Place it whole, or use scan.",
                step.source,
            )
    layout = [(d.id, avals.describe(s.aval)) for s in plan.slots for d in s.site.devices]
    topic = f"devplace/{hashlib.sha256(repr(layout).encode()).hexdigest()}"
    missing = sharding.meet(topic, owners, PATIENCE_SECONDS)
    if missing:
        raise error(
            f"process {min(missing)} did not arrive with the same plan in {PATIENCE_SECONDS:g} s."
            " Every process must make this call, with the same shapes and the same devices from"
            f' jax.devices(); a target such as "cpu" is a different device in each.\n{plan}'
        )
