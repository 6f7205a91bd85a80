"""Asking XLA's sharding propagation what it would choose, and JAX's distributed runtime."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.mlir import ir, passmanager
from jax.extend.mlir.dialects import sdy

from devplace._compat import private
from devplace._compat.private import core, xla_client
from devplace._compat.types import AnyArray, Array, Aval

distributed = private.Module("jax._src.distributed")


class Spec(NamedTuple):
    """A sharding as XLA describes it. A program may have several meshes."""

    dimensions: tuple[tuple[str, ...], ...] = ()
    """For each dimension, the names of the mesh axes that split it."""
    mesh: tuple[tuple[str, int], ...] = ()
    """The name and size of each axis of the mesh. Both fields are empty if nothing is split."""


def propagated(lowered: Any, count: int) -> list[Spec]:
    """The shardings that XLA would give the last `count` results. Nothing is compiled."""
    original = lowered.compiler_ir()
    with original.context:
        module = original.operation.clone(ip=False)
        passmanager.PassManager.parse("builtin.module(sdy-propagation-pipeline)").run(module)
        symbols = ir.SymbolTable(module)
        main = symbols["main"]
        if "res_attrs" not in main.attributes:
            return [Spec()] * count
        results = [ir.DictAttr(a) for a in ir.ArrayAttr(main.attributes["res_attrs"])]
        return [_spec(found, symbols) for found in results[len(results) - count :]]


def _spec(attributes: Any, symbols: Any) -> Spec:
    if "sdy.sharding" not in attributes:
        return Spec()
    found = sdy.TensorShardingAttr(attributes["sdy.sharding"])
    axes = [
        map(sdy.AxisRefAttr, sdy.DimensionShardingAttr(d).axes) for d in found.dimension_shardings
    ]
    dimensions = tuple(tuple(a.name for a in refs if a.sub_axis_info is None) for refs in axes)
    if not any(dimensions):
        return Spec()
    mesh = sdy.MeshAttr(symbols[ir.FlatSymbolRefAttr(found.mesh_or_ref).value].attributes["mesh"])
    return Spec(dimensions, tuple((a.name, a.size) for a in map(sdy.MeshAxisAttr, mesh.axes)))


def scatter(x: np.ndarray, aval: Aval, sharding: jax.NamedSharding) -> Array:
    """A sharded array of exactly this dtype and weak type, from its whole value."""
    indices = sharding.addressable_devices_indices_map(aval.shape)
    return assemble([np.asarray(x[index]) for index in indices.values()], aval, sharding)


def assemble(shards: Sequence[AnyArray], aval: Aval, sharding: jax.NamedSharding) -> Array:
    """The same from this process's shards, which are NumPy's or on devices of the mesh's client."""
    typed = core.update_aval_with_sharding(aval, sharding)
    devices = list(sharding.addressable_devices_indices_map(aval.shape))
    return xla_client.batched_device_put(typed, sharding, shards, devices, True, enable_x64=True)


def elsewhere(aval: Aval, sharding: jax.sharding.Sharding) -> Array:
    """This process's handle on an array that only another process holds."""
    return xla_client.batched_device_put(aval, sharding, [], [], True, enable_x64=True)


def meet(topic: str, processes: set[int], seconds: float) -> set[int]:
    """Announce a topic, wait for these processes to do so too, and return those that did not."""
    client, missing = distributed.global_state.client, set()
    client.key_value_set(f"{topic}/{jax.process_index()}", "here", allow_overwrite=True)
    for process in processes:
        try:
            client.blocking_key_value_get(f"{topic}/{process}", int(1000 * seconds))
        except jax.errors.JaxRuntimeError:
            missing.add(process)
    return missing
