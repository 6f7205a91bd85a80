"""A mesh as a target: a region is then an SPMD program on its devices."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support import LOG1P, assert_same, away, both_jits, each_of, normal, refused, total

import devplace
from devplace._run.move import meshes

two_accelerators = pytest.mark.skipif(jax.device_count() < 2, reason="needs two accelerators")
orchestrated = pytest.mark.parametrize("run", [devplace.jit, lambda f: f], ids=["jit", "eager"])


def rows_of(devices, name="rows"):
    return jax.NamedSharding(jax.sharding.Mesh(np.array(devices), name), jax.P(name))


@pytest.fixture
def cpus():
    return rows_of(jax.devices("cpu"), "hosts")


@orchestrated
def test_a_region_and_its_derivative_run_on_the_mesh(run, cpus, xla, home):
    def f(x):
        y = devplace.on(cpus.mesh)(lambda h: jnp.log1p(h * h).sum(0))(
            devplace.transfer(jnp.tanh(x), cpus)
        )
        return y

    x = normal(6, 4)
    got = run(jax.value_and_grad(total(f)))(x)
    assert xla.where(LOG1P) == cpus.device_set and xla.at_home() and got[1].device == home
    assert_same(got, jax.value_and_grad(lambda x: jnp.log1p(jnp.tanh(x) ** 2).sum())(x))


@orchestrated
def test_collectives_in_a_region(run, cpus, xla):
    def centred(h):
        return jnp.log1p(h * h) - lax.pmean(h.mean(), "hosts")

    region = devplace.on(cpus.mesh)(
        jax.shard_map(centred, mesh=cpus.mesh, in_specs=cpus.spec, out_specs=cpus.spec)
    )
    x = normal(6, 4)
    got = run(jax.grad(lambda x: jnp.sin(region(jnp.tanh(x))).sum()))(x)
    assert xla.where(f"{LOG1P}|all_reduce") == cpus.device_set and not xla.where("callback")
    want = jax.grad(lambda x: jnp.sin(jnp.log1p((h := jnp.tanh(x)) ** 2) - h.mean()).sum())(x)
    assert_same(got, want)


@two_accelerators
def test_state_moves_shard_for_shard(cpus, xla, monkeypatch):
    @devplace.jit
    def step(w, moment):
        gradient = jnp.tanh(w)
        with devplace.on(cpus.mesh):
            moment = 0.5 * moment + jnp.log1p(gradient**2)
        return w - moment, devplace.transfer(moment, cpus)

    here, w = rows_of(jax.devices()), normal(8, 4)
    state = jax.device_put(w, here), devplace.transfer(jnp.ones((8, 4)), cpus)
    monkeypatch.setattr(meshes, "gather", None)
    got, moment = step(*state)
    assert got.sharding.is_equivalent_to(here, 2) and moment.sharding.is_equivalent_to(cpus, 2)
    assert xla.where(LOG1P) == cpus.device_set
    assert_same(got, w - 0.5 - jnp.log1p(jnp.tanh(w) ** 2))


@two_accelerators
@orchestrated
def test_meshes_of_different_shapes(run, xla, cpu):
    here, there = rows_of(jax.devices()), rows_of([cpu], "one")

    def f(x, w):
        return (x * devplace.on(there.mesh)(lambda: jnp.log1p(x * x) + w)()).sum()

    x = normal(8, 4)
    got = run(jax.grad(f))(jax.device_put(x, here), jax.device_put(x, there))
    assert xla.where(LOG1P) == {cpu} and got.sharding.device_set == here.device_set
    assert_same(got, jax.grad(lambda y: (y * (jnp.log1p(y * y) + x)).sum())(x))


def test_two_stages_on_two_meshes_forward_and_backward(xla):
    first, second = (rows_of([device]).mesh for device in jax.devices("cpu"))

    def loss(on, a, b, x):
        def stages(x):
            h = on(first)(lambda: jnp.log1p((x @ a) ** 2))()
            return on(second)(lambda: jnp.expm1(h @ b) ** 2)()

        return devplace.chunked(stages, size=2)(x).sum()

    args = normal(4, 4) / 4, normal(4, 4, seed=1) / 4, normal(8, 4)
    got = devplace.jit(jax.grad(lambda *args: loss(devplace.on, *args), (0, 1)))(*args)
    assert (xla.where(LOG1P), xla.where("minus_one")) == tuple({d} for d in jax.devices("cpu"))
    assert_same(got, jax.grad(lambda *args: loss(lambda _: lambda f: f, *args), (0, 1))(*args))


def test_a_plain_jit_cannot_reach_another_mesh(cpus):
    with refused("cannot reach mesh.*orchestrate"):
        jax.jit(devplace.on(cpus.mesh)(jnp.sin))(normal(4))


@two_accelerators
def test_a_plain_jit_runs_a_region_on_its_own_mesh(xla):
    here = rows_of(jax.devices())
    jax.jit(devplace.on(here.mesh)(jnp.log1p))(jax.device_put(normal(4), here))
    assert xla.where(LOG1P) == here.device_set and not xla.where("callback")


NEED_ONE_SPLIT = {
    "update": lambda x: lax.dynamic_update_slice(jnp.zeros_like(x), x[:, :2], (0, 0)),
    "cond": lambda x: lax.cond(x[:, 0].sum() > -99, jnp.sin, jnp.zeros_like, x),
    "loop": lambda x: lax.fori_loop(0, 3, lambda _, h: jnp.sin(h), x),
}


@two_accelerators
@each_of(kinds=["Explicit Explicit", "Auto Explicit", "Explicit Auto"], name=[*NEED_ONE_SPLIT])
@pytest.mark.quick_every(4)
def test_either_mesh_may_have_explicit_axes(kinds, name, xla):
    here, there = (
        jax.sharding.Mesh(np.array(devices), "i", axis_types=(jax.sharding.AxisType[kind],))
        for devices, kind in zip(
            [jax.devices()[:2], jax.devices("cpu")], kinds.split(), strict=True
        )
    )

    def f(x):
        return jnp.log1p(NEED_ONE_SPLIT[name](x) ** 2).sum()

    with jax.set_mesh(here):
        x, region = jax.device_put(normal(4, 4), jax.P("i")), devplace.on(there)(f)
        got = devplace.jit(jax.grad(region))(x), jax.grad(devplace.jit(region))(x)
        devplace.jit(jax.grad(region)).lower(x).compile()
        assert xla.where(LOG1P) == set(there.devices)
        assert_same(got, (jax.grad(f)(x),) * 2)
    assert got[0].sharding.is_equivalent_to(x.sharding, 2)


@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
@pytest.mark.parametrize("move", [devplace.transfer, jax.device_put])
def test_a_move_onto_a_mesh_keeps_its_split(move, kind, xla):
    mesh = jax.make_mesh((2,), "i", (jax.sharding.AxisType[kind],), devices=jax.devices("cpu"))
    rows, x = jax.NamedSharding(mesh, jax.P("i")), normal(8, 4) ** 2
    programs = [lambda x: move(jnp.tanh(x), rows)]
    if kind == "Auto":  # With Explicit axes, `device_put` would change the carry's type.
        programs.append(lambda x: lax.fori_loop(0, 2, lambda _, x: move(jnp.log1p(x), rows), x))
    for f in programs:
        assert devplace.jit(f)(x).sharding.is_equivalent_to(rows, 2)
    assert xla.at_home()


@both_jits
@pytest.mark.parametrize("count", [1, pytest.param(2, marks=two_accelerators)])
def test_two_meshes_over_the_same_devices(count, jit, xla, home):
    if count == 1 and jit is jax.jit and home.device_kind == "cpu":
        pytest.skip("a mesh does not tell one device of the stand-in from the CPU")
    first, second = (rows_of(jax.devices()[:count], name) for name in "ab")
    mapped = jax.shard_map(jnp.tanh, mesh=second.mesh, in_specs=second.spec, out_specs=second.spec)

    def f(x, y, region):
        h = region(x)
        return h, 2 * y, lax.with_sharding_constraint(-h, second), mapped(h)

    args = jax.device_put(normal(8) ** 2, first), jax.device_put(normal(8), second)
    got = jit(lambda x, y: f(x, y, away))(*args)
    assert xla.on_cpu() and all(y.sharding.is_equivalent_to(first, 1) for y in got)
    assert_same(got, jax.jit(lambda x, y: f(x, y, jnp.log1p))(*args))


@two_accelerators
def test_the_same_devices_in_another_order_are_a_target():
    here, there = rows_of(jax.devices()), rows_of(jax.devices()[::-1])
    x = jax.device_put(normal(8, 4), here)
    got = devplace.jit(lambda x: devplace.on(there.mesh)(jnp.sin)(2 * x) + x)(x)
    assert got.sharding.is_equivalent_to(here, 2)
    assert_same(got, jnp.sin(2 * x) + x)
