"""Asking XLA's sharding propagation what it would choose, and JAX's distributed runtime."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.mlir import ir, passmanager
from jax.extend.mlir.dialects import sdy

from devplace._compat import private
from devplace._compat.private import core, xla_client
from devplace._compat.types import AnyArray, Array, Aval

distributed = private.Module("jax._src.distributed")

Spec = tuple[tuple[int, ...], ...]
"""For each dimension, the positions of the mesh axes that split it."""


def propagated(lowered: Any, count: int, sizes: Sequence[int]) -> list[Spec | None]:
    """The shardings that XLA would give the last `count` results. Nothing is compiled.

    A program may have several meshes. A result gets None if its mesh has other axis `sizes`.
    """
    original = lowered.compiler_ir()
    with original.context:
        module = original.operation.clone(ip=False)
        passmanager.PassManager.parse("builtin.module(sdy-propagation-pipeline)").run(module)
        symbols = ir.SymbolTable(module)
        main = symbols["main"]
        if "res_attrs" not in main.attributes:
            return [()] * count
        results = [ir.DictAttr(a) for a in ir.ArrayAttr(main.attributes["res_attrs"])]
        return [_spec(found, symbols, sizes) for found in results[len(results) - count :]]


def _spec(attributes: Any, symbols: Any, sizes: Sequence[int]) -> Spec | None:
    if "sdy.sharding" not in attributes:
        return ()
    found = sdy.TensorShardingAttr(attributes["sdy.sharding"])
    dimensions = [sdy.DimensionShardingAttr(d).axes for d in found.dimension_shardings]
    if not any(dimensions):
        return ()
    mesh = symbols[ir.FlatSymbolRefAttr(found.mesh_or_ref).value].attributes["mesh"]
    axes = [*map(sdy.MeshAxisAttr, sdy.MeshAttr(mesh).axes)]
    if [axis.size for axis in axes] != [*sizes]:
        return None
    names = [axis.name for axis in axes]
    return tuple(
        tuple(names.index(a.name) for a in map(sdy.AxisRefAttr, refs) if a.sub_axis_info is None)
        for refs in dimensions
    )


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
