import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType
from support import (
    LOG1P,
    RUNNERS,
    SVD,
    assert_same,
    away,
    both_jits,
    each_of,
    everywhere,
    normal,
    refused,
    total,
    unplaced,
)

import devplace

P = jax.P
pytestmark = pytest.mark.skipif(jax.device_count() < 2, reason="needs two accelerators")


def mesh_of(kind=AxisType.Auto):
    return jax.sharding.Mesh(np.array(jax.devices()[:2]), "i", axis_types=(kind,))


def loop(on):
    return lambda x: lax.scan(lambda c, _: (jnp.tanh(on("cpu")(jnp.log1p)(c * c)), c), x, length=2)


PROGRAMS = {
    "region alone": lambda on: on("cpu")(lambda x: jnp.log1p(x * x)),
    "transposed and reduced": lambda on: on("cpu")(
        lambda x: (jnp.log1p(x * x).T, x.sum(0), x.sum((1, 2)))
    ),
    "gradient": lambda on: jax.grad(
        total(lambda x: jnp.tanh(on("cpu")(lambda y: jnp.log1p(y * y) * y)(jnp.tanh(x))))
    ),
    "decomposition": lambda on: on("cpu")(lambda x: jnp.linalg.svd(x, compute_uv=False)),
    "loop": loop,
}


@each_of(mode=["auto", "auto in set_mesh", "explicit"], name=[*PROGRAMS], run=RUNNERS)
@pytest.mark.quick_every(10)
def test_results_are_sharded_as_without_the_annotation(mode, name, run, xla):
    mesh = mesh_of(AxisType.Explicit if mode == "explicit" else AxisType.Auto)
    x = jax.device_put(normal(4, 4, 4), jax.NamedSharding(mesh, P("i")))
    with contextlib.nullcontext() if mode == "auto" else jax.set_mesh(mesh):
        got = run(PROGRAMS[name](devplace.on))(x)
        assert xla.on_cpu(f"{LOG1P}|{SVD}")
        want = jax.jit(PROGRAMS[name](unplaced))(x)
    assert_same(got, want)
    for g, w in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        assert g.sharding.is_equivalent_to(w.sharding, w.ndim)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.quick_every(2)
def test_grad_outside_with_unsharded_weights_a_table_and_state(kind, xla, cpu):
    mesh, table = mesh_of(kind), np.ones((4, 2**13), np.float32)
    x, w = jax.device_put(normal(4, 4), jax.NamedSharding(mesh, P("i"))), normal(4, 4, seed=1)

    def program(on):
        return lambda w, x: (on("cpu")(jnp.log1p)(jnp.tanh(x @ w) ** 2) @ table).mean()

    with jax.set_mesh(mesh):
        got = jax.grad(devplace.jit(program(devplace.on)))(w, x)
        assert xla.where("dot_general") == set(mesh.devices)
        assert_same(got, jax.grad(program(unplaced))(w, x))
        assert devplace.jit(lambda x: devplace.transfer(x + 1, "cpu"))(x).devices() == {cpu}


@each_of(kind=[AxisType.Auto, AxisType.Explicit], run=RUNNERS)
@pytest.mark.quick_every(2)
def test_a_region_in_shard_map_sees_its_own_shard(kind, run, xla):
    mesh = mesh_of(kind)

    def program(on):
        def local(x, w):
            return lax.pmean(on("cpu")(lambda: jnp.log1p(x * x * w).cumsum(0))().sum(), "i")

        return jax.value_and_grad(
            jax.shard_map(local, mesh=mesh, in_specs=(P("i"), P()), out_specs=P()), (0, 1)
        )

    with jax.set_mesh(mesh):
        args = jax.device_put(normal(6, 5), P("i")), jnp.ones(5)
        got = run(program(devplace.on))(*args)
        assert xla.on_cpu(f"{LOG1P}.*3x5") and not xla.where("all_gather")
        assert_same(got, jax.jit(program(unplaced))(*args))


@both_jits
def test_what_a_region_in_shard_map_cannot_do(jit):
    mesh = mesh_of()

    def mapped(f):
        return jax.shard_map(f, mesh=mesh, in_specs=P("i"), out_specs=P("i"))

    with refused("collective psum.*Move it out"):
        jit(mapped(devplace.on("cpu")(lambda x: x + lax.psum(x, "i"))))(normal(4))
    with refused("whole shard_map"):
        jit(devplace.on("cpu")(jax.jit(mapped(jnp.sin))))(normal(4))
    square = jax.sharding.Mesh(np.array(jax.devices()[:2]).reshape(2, 1), ("i", "j"))
    with refused("only some of the mesh's axes"):
        jit(jax.shard_map(away, mesh=square, in_specs=P("i"), out_specs=P("i"), axis_names={"i"}))(
            normal(4)
        )


@everywhere
def test_a_region_as_the_whole_arm_of_a_branch(run, xla):
    mesh = mesh_of(AxisType.Explicit)
    x = jax.device_put(normal(4, 4) ** 2, jax.NamedSharding(mesh, P("i")))
    with jax.set_mesh(mesh):
        got = run(lambda p, x: lax.cond(p, away, jnp.tanh, x))(True, x)
    assert_same(got, np.log1p(np.asarray(x)))
    assert xla.on_cpu() and got.sharding.is_equivalent_to(x.sharding, 2)


@pytest.mark.parametrize("move", [lambda x, _: x, devplace.transfer], ids=["plain", "transfer"])
def test_a_sharded_argument_reaches_an_inner_jit_when_home_is_off_its_mesh(move, xla, cpu):
    x = jax.device_put(normal(4, 4) ** 2, jax.NamedSharding(mesh_of(AxisType.Explicit), P("i")))
    inner = jax.jit(lambda x: jnp.log1p(x) * 2)
    got = devplace.jit(lambda x: inner(move(inner(x), "cpu")), device="cpu")(x)
    assert xla.where(LOG1P) == {cpu}
    assert_same(got, np.log1p(np.log1p(np.asarray(x)) * 2) * 2)
