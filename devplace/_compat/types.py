"""Names for JAX's objects. Those that JAX does not type, or that vary by version, are protocols."""

from collections.abc import Hashable, Iterable, Sequence
from typing import Any, Protocol, TypeAlias

import jax
import jax.extend.core
import numpy as np

Array: TypeAlias = jax.Array
"""An array on a device, or its tracer."""

HostArray: TypeAlias = np.ndarray
AnyArray: TypeAlias = Array | HostArray

Aval: TypeAlias = jax.core.ShapedArray
"""The type of a value. That of a token or a `Ref` lacks fields, so ask `avals.is_array` first."""

Effect: TypeAlias = jax.extend.core.Effect
Mesh: TypeAlias = jax.sharding.Mesh
Primitive: TypeAlias = jax.extend.core.Primitive

Params: TypeAlias = dict[str, Any]
"""The parameters of an equation, by name."""


class Tree(Hashable, Protocol):
    """The structure of a pytree: a `PyTreeDef`."""

    num_leaves: int

    def unflatten(self, leaves: Iterable[object]) -> Any: ...


class Client(Protocol):
    """One backend's connection to its devices."""

    def devices(self) -> list["Device"]: ...
    def local_devices(self) -> list["Device"]: ...
    def process_index(self) -> int: ...


class Device(Hashable, Protocol):
    """A `jax.Device`."""

    id: int
    client: Client
    device_kind: str
    local_hardware_id: int
    platform: str
    process_index: int

    def addressable_memories(self) -> list[Any]: ...
    def memory_stats(self) -> dict[str, int] | None: ...


class Atom(Hashable, Protocol):
    """An operand or result in a jaxpr: a variable, or a `Literal`."""

    aval: Aval
    val: Any
    """Only a `Literal` has this."""


class SourceInfo(Protocol):
    """Where an equation was traced, and under which named scopes and transformations."""

    traceback: Any
    name_stack: Any

    def replace(self, **changes: object) -> "SourceInfo": ...


class Eqn(Protocol):
    primitive: Primitive
    invars: list[Atom]
    outvars: list[Atom]
    params: Params
    effects: frozenset[Effect]
    source_info: SourceInfo
    ctx: Any

    def replace(self, **changes: object) -> "Eqn": ...


class Jaxpr(Hashable, Protocol):
    """A jaxpr with the values of its constants. Before JAX 0.11 this is a `ClosedJaxpr`."""

    jaxpr: Any
    consts: list[Array]
    constvars: list[Atom]
    invars: list[Atom]
    outvars: list[Atom]
    eqns: list[Eqn]
    effects: frozenset[Effect]
    is_high: bool

    @property
    def in_avals(self) -> Sequence[Aval]: ...
    @property
    def out_avals(self) -> Sequence[Aval]: ...


class LoweringContext(Protocol):
    """What JAX passes to a lowering rule. Only `_compat.lowering` looks inside."""

    module_context: Any
    platforms: Sequence[str] | None
    avals_out: Sequence[Aval]


class Axis(Hashable, Protocol):
    """The axis of a `vmap`, as JAX passes it to a batching rule."""

    size: int
