"""Sites: the places where work runs and arrays wait.

The passes ask a site questions and never test its class. Two tables dispatch on the classes:
`_run/compile/executables.py` says how each compiles a segment, and `_run/move/routes.py` how
arrays move.

    at(jax.devices("cpu")[0]).name    # "cpu:0"
    locate(np.ones(3))                # Location(HOST, committed=False)
"""

import dataclasses
import functools
from typing import NamedTuple

import jax
import numpy as np

from devplace._compat import arrays
from devplace._compat.types import Array, Aval, Device, Mesh
from devplace._core import avals

GPU_BACKENDS = ("cuda", "rocm", "oneapi", "mps")
PINNED = "pinned_host"


class Site:
    name: str
    """How the site is printed. For a local device, this is a target that names it."""
    platform: str = ""
    """What JAX lowers for there, such as "cuda"."""
    handle: Device | Mesh | None = None
    """JAX's own object for the site, which is what a plan shows to users."""
    devices: tuple[Device, ...] = ()
    memory: str | None = None
    """The memory kind, where it is not the device's own memory."""
    is_local: bool = False
    """Whether this is one device of this process."""
    mesh: Mesh | None = None
    is_remote: bool = False
    """Whether this is one device of another process."""
    makes_views: bool = False
    """Whether a segment's results there share memory with its inputs."""

    @property
    def is_mesh(self) -> bool:
        return self.mesh is not None

    @property
    def is_cpu(self) -> bool:
        return self.platform == "cpu"

    @property
    def is_local_cpu(self) -> bool:
        return self.is_local and self.is_cpu

    @property
    def processor(self) -> "Site":
        """The site that computes on what is kept here."""
        return self

    def keeping(self, aval: Aval) -> "Site":
        """This site, in the memory that a type asks for."""
        return self


@dataclasses.dataclass(frozen=True)
class Placeholder(Site):
    """Stands for a site that is chosen later."""

    name: str


UNPLACED = Placeholder("unplaced")
"""The site of a node that no pass has placed yet."""
HOME = Placeholder("home")
"""The target `"home"`, until a call says which device that is."""


@dataclasses.dataclass(frozen=True)
class Host(Site):
    """Python itself. It holds NumPy arrays, slices them, and drives loops that span devices."""

    behind: Device | None = None
    """The CPU device whose memory these NumPy arrays view, if any."""
    platform = "cpu"
    makes_views = True

    @property
    def name(self) -> str:  # type: ignore[override]
        return "host" if self.behind is None else Local(self.behind).name

    @property
    def handle(self) -> Device | None:  # type: ignore[override]
        return self.behind


HOST = Host()


@dataclasses.dataclass(frozen=True)
class OneDevice(Site):
    device: Device

    def __post_init__(self) -> None:
        device, platform = self.device, arrays.lowering_platform(self.device)
        vars(self).update(handle=device, devices=(device,), platform=platform)

    @property
    def backend(self) -> str:
        clients = arrays.backends().items()
        name = next((n for n, client in clients if client is self.device.client), self.platform)
        return "gpu" if name in GPU_BACKENDS else name


@dataclasses.dataclass(frozen=True)
class Local(OneDevice):
    """A device of this process."""

    memory: str | None = None
    is_local = True

    @property
    def name(self) -> str:  # type: ignore[override]
        name = f"{self.backend}:{self.device.client.local_devices().index(self.device)}"
        return "cpu" if arrays.is_private(self.device) else name

    @property
    def processor(self) -> Site:
        return at(self.device)

    def keeping(self, aval: Aval) -> Site:
        return Local(self.device, PINNED) if avals.is_offloaded(aval) and not self.memory else self


@dataclasses.dataclass(frozen=True)
class Remote(OneDevice):
    """A device of another process, under `jax.distributed`."""

    is_remote = True

    @property
    def name(self) -> str:  # type: ignore[override]
        return f"{self.backend} {self.device.id} of process {self.device.process_index}"


@dataclasses.dataclass(frozen=True)
class Sharded(Site):
    """Several devices that run one SPMD program."""

    mesh: Mesh = dataclasses.field()

    def __post_init__(self) -> None:
        devices = tuple(self.mesh.devices.flat)
        axes = ", ".join(f"{axis}={size}" for axis, size in self.mesh.shape.items())
        name, platform = f"mesh({axes})", arrays.lowering_platform(devices[0])
        vars(self).update(name=name, handle=self.mesh, devices=devices, platform=platform)


@dataclasses.dataclass(frozen=True)
class Foreign(Site):
    """The home of a program that someone else compiles, where that is not one known device."""

    platform: str = dataclasses.field()
    devices: tuple[Device, ...] = ()
    """Its devices, where JAX says which they are."""
    propagates: bool = False
    """Whether XLA chooses how its values are sharded over several devices."""

    @property
    def name(self) -> str:  # type: ignore[override]
        return self.platform

    def covers(self, target: Site) -> bool:
        """Whether work for another CPU can stay in this program, since all CPUs are the host."""
        return self.is_cpu and target.is_cpu


class Location(NamedTuple):
    """A site, and whether arrays there are committed to it, as JAX uses that word."""

    site: Site
    committed: bool = False


@functools.lru_cache(1024)
def at(place: Device | Mesh) -> Site:
    """The site for one of JAX's devices or meshes."""
    if isinstance(place, Mesh):
        return Sharded(place)
    return Local(place) if place.process_index == place.client.process_index() else Remote(place)


@functools.lru_cache(1024)
def of_sharding(sharding: jax.sharding.Sharding) -> Site:
    if isinstance(sharding, jax.NamedSharding):
        return at(sharding.mesh) if isinstance(sharding.mesh, Mesh) else HOST
    device, *others = devices = arrays.devices_in_order(sharding)
    if others:
        return at(Mesh(np.array(devices), "devices"))
    in_own_memory = sharding.memory_kind in (None, "device") or at(device).is_remote
    return at(device) if in_own_memory else Local(device, sharding.memory_kind)


def locate(x: object) -> Location:
    """Where an array, a `Ref` or a `jax.ShapeDtypeStruct` is. Anything else is on the host."""
    x = arrays.ref_value(x) if isinstance(x, jax.Ref) else arrays.token_data(x)
    if not isinstance(x, Array | jax.ShapeDtypeStruct) or x.sharding is None:
        return Location(HOST)
    site = of_sharding(x.sharding)
    # As for `jax.jit`, an abstract argument with a sharding is committed to it.
    return Location(site, site != HOST and getattr(x, "committed", True))


def default() -> Site:
    """JAX's current default device."""
    chosen = jax.config.jax_default_device
    return at(chosen if isinstance(chosen, jax.Device) else jax.local_devices(backend=chosen)[0])


def beside_host() -> Site:
    """The device for work on NumPy's data: the first CPU, or ours if JAX was told to have none."""
    client = arrays.backends().get("cpu")
    return at(client.local_devices()[0]) if client else private_cpu()


def private_cpu() -> Site:
    """A CPU that a callback can use. Using a JAX client from its own callback can deadlock."""
    return at(arrays.private_cpu())
