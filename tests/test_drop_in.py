"""`devplace.jit` with all of `jax.jit`'s keywords and methods, and `orchestrate`."""

import gc
import inspect
import re
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
from jax import lax
from support import LOG1P, TANH, X, assert_same, away, callbacks, refused, total

import devplace
from devplace.testing import assert_runs_on

SHAPE = jax.ShapeDtypeStruct(X.shape, X.dtype)
WANT = np.tanh(np.log1p(np.tanh(X)))
EMBED = {"xla_embed_ir_in_executable": True}


def mixed(x):
    return jnp.tanh(away(jnp.tanh(x)))


def rows_of(devices):
    return jax.NamedSharding(jax.sharding.Mesh(np.array(devices), "rows"), jax.P("rows"))


def orchestrated(fun, **options):
    return devplace.orchestrate(jax.jit(fun, **options))


def in_a_block(fun, **options):
    return devplace.on("cpu", only="log1p")(jax.jit(fun, **options))


owners = pytest.mark.parametrize("jit", [devplace.jit, orchestrated, in_a_block])


def test_every_keyword_is_taken():
    theirs = set(inspect.signature(jax.jit).parameters) - {"backend"}
    assert theirs <= set(inspect.signature(devplace.jit).parameters)


@owners
def test_shardings(jit, xla):
    rows = rows_of(jax.devices())
    f = jit(mixed, in_shardings=rows, out_shardings=rows)
    assert f(X).sharding.is_equivalent_to(rows, 1)
    assert xla.on_cpu() and xla.where(TANH) == set(jax.devices())
    assert_same(f(X), WANT)
    with refused("committed to"):
        f(devplace.transfer(X, "cpu:1"))


def test_a_sharding_on_a_target_keeps_state_there(xla, home, cpu):
    there = devplace.transfer(X, "cpu").sharding
    f = devplace.jit(lambda x: (jnp.tanh(x), away(x)), out_shardings=(None, there))
    assert [y.device for y in f(X)] == [home, cpu] and xla.at_home()
    inner = jax.jit(away, out_shardings=there)
    assert devplace.jit(lambda x: inner(jnp.tanh(x)))(X).device == cpu and xla.at_home()


@pytest.mark.parametrize("how", ["constraint", "inner jit", "one device"])
def test_a_sharding_that_is_asked_for_inside_chooses_home(how, xla):
    devices = jax.devices()[-1:] if how == "one device" else jax.devices()
    want = jax.device_put(X, devices[0]).sharding if how == "one device" else rows_of(devices)
    f = jax.jit(mixed, out_shardings=want)
    if how == "constraint":
        f = lambda x: lax.with_sharding_constraint(mixed(x), want)  # noqa: E731
    assert devplace.jit(f)(X).sharding.is_equivalent_to(want, 1)
    assert xla.on_cpu() and xla.where(TANH) == set(devices)


@owners
def test_compiler_options(jit):
    assert_same(jit(mixed, compiler_options=EMBED)(X), WANT)
    with pytest.raises(jax.errors.JaxRuntimeError, match="no_such_option"):
        jit(mixed, compiler_options={"no_such_option": True})(X)


@owners
def test_donation_is_jaxs(jit):
    f = jit(lambda used, unused, odd: away(used) + odd.sum(), donate_argnums=(0, 1, 2))
    args = [jnp.ones(4), jnp.ones(4), jnp.ones(7)]
    with pytest.warns(UserWarning, match=r"donated buffers were not usable: f32\[7\]\."):
        f(*args)
    assert [x.is_deleted() for x in args] == [True, False, False]


def test_ahead_of_time(xla, cpu1):
    lowered = devplace.jit(lambda x, n: mixed(x) * n, static_argnums=1).lower(SHAPE, 2)
    parts = re.split(r"(?m)^// segment \d on (.*)\n", lowered.as_text())[1:]
    assert [
        (name == "cpu:0", LOG1P in text) for name, text in zip(parts[::2], parts[1::2], strict=True)
    ] == [(False, False), (True, True), (False, False)]
    assert xla.modules == []
    compiled = lowered.compile()
    assert len(xla.modules) == 3 and xla.on_cpu() and xla.at_home()
    assert_same([compiled(X), compiled(jnp.asarray(X))], [2 * WANT] * 2)
    assert compiled.cost_analysis()["transcendentals"] == 12 and "HloModule" in compiled.as_text()
    assert compiled.memory_analysis().output_size_in_bytes == 16
    assert len([text for _, text in xla.modules if "devplace" in text]) == 3
    with pytest.raises(TypeError, match=r"f32\[4\].*f32\[2\]"):
        compiled(X[:2])
    with pytest.raises(TypeError, match="tracer"):
        jax.vmap(compiled)(X[None])
    with refused("committed to"):
        compiled(jax.device_put(X, cpu1))


def test_ahead_of_time_on_a_mesh(xla):
    rows = rows_of(jax.devices())
    lowered = devplace.jit(mixed, in_shardings=rows).lower(SHAPE)
    assert lowered.as_text().count(TANH) == 2 and xla.modules == []
    compiled, x = lowered.compile(), jax.device_put(X, rows)
    count = len(xla.modules)
    assert compiled(x).sharding.is_equivalent_to(compiled.output_shardings, 1)
    assert len(xla.modules) == count and xla.where(TANH) == set(jax.devices())


def test_ahead_of_time_with_an_abstract_ref():
    def update(ref):
        ref[...] = away(ref[...]) + 1

    rows = rows_of(jax.devices())
    shape = jax.ShapeDtypeStruct(X.shape, X.dtype, sharding=rows, is_ref=True)
    ref = jax.new_ref(jax.device_put(X, rows))
    devplace.jit(update).lower(shape).compile()(ref)
    assert_same(ref[...], np.log1p(X) + 1)


def test_eval_shape_says_where_results_stay(home, cpu):
    f = devplace.jit(lambda x: (mixed(x), devplace.transfer(x, "cpu")))
    assert [y.sharding.device_set for y in f.eval_shape(SHAPE)] == [{home}, {cpu}]
    assert jax.jit(lambda x: x * f.eval_shape(x)[0].size)(X)[1] == 4


@pytest.mark.parametrize("jit", [jax.jit, devplace.jit])
def test_lowering_inside_a_block_obeys_it(jit, xla):
    with devplace.on("cpu", only="log1p"):
        compiled = jit(lambda x: jnp.tanh(jnp.log1p(x))).lower(X).compile()
    assert_same(compiled(X), np.tanh(np.log1p(X)))
    assert xla.on_cpu() and xla.at_home()


def test_orchestrate_needs_no_callback_and_keeps_state_away(xla, home, cpu):
    @jax.jit
    def step(x):
        return mixed(x), devplace.transfer(away(x), "cpu")

    def loop(x):
        return lax.scan(lambda c, _: (mixed(c), None), x, length=2)[0]

    with devplace.orchestrate():
        assert [y.device for y in step(X)] == [home, cpu]
        got = loop(X), jax.grad(total(jax.jit(mixed)))(X)
    assert xla.on_cpu() and xla.at_home() and not xla.where("callback")
    assert_same(got, (loop(X), jax.grad(total(mixed))(X)))
    assert callbacks(mixed, X) == callbacks(orchestrated(mixed), X) == 1


def test_orchestrate_leaves_other_jits_alone(xla):
    f = jax.jit(jnp.tanh)
    for call in [f, devplace.orchestrate(f)] * 2:
        call(X)
    plain, orchestrated = xla.modules  # It is traced once for each runner.
    assert plain == orchestrated


def test_plan_and_profile_take_objects_and_change_nothing():
    @devplace.orchestrate
    def step(model):
        model["w"] = jax.jit(model["layer"], donate_argnums=0)(model["w"])

    model = {"layer": mixed, "w": jnp.asarray(X)}
    assert_runs_on(step.plan(model), "log1p", "cpu")
    assert_runs_on(devplace.profile(step, model).plan, "log1p", "cpu")
    assert_same(model["w"], X)
    step(model)
    assert_same(model["w"], WANT)


def lowered_in_a_block(f, x):
    with devplace.orchestrate():
        return jax.jit(f, donate_argnums=0).lower(x)


@pytest.mark.parametrize(
    "lower",
    [
        lambda f, x: devplace.orchestrate(jax.jit(f, donate_argnums=0)).lower(x),
        lambda f, x: devplace.orchestrate(jax.jit(f, donate_argnums=0)).trace(x).lower(),
        lowered_in_a_block,
    ],
    ids=["lower", "trace", "block"],
)
def test_an_orchestrated_jit_is_the_same_ahead_of_time(lower, xla, cpu):
    x = jnp.array(X)
    compiled = lower(lambda x: jnp.log1p(jax.device_put(jnp.tanh(x), cpu)), x).compile()
    got = compiled(x)
    assert got.device == cpu and xla.on_cpu() and xla.at_home() and x.is_deleted()
    assert_same(got, np.log1p(np.tanh(X)))


def test_a_librarys_jit_is_orchestrated_ahead_of_time(cpu):
    eqx = pytest.importorskip("equinox")
    f = devplace.orchestrate(eqx.filter_jit(lambda x, to: devplace.transfer(x + 1, to)))
    assert f.lower(jnp.array(X), "cpu").compile()(jnp.array(X), "cpu").device == cpu


def test_what_a_region_saves_does_not_depend_on_earlier_calls(xla):
    solve = devplace.on("cpu")(
        lambda u: jax.lax.scan(lambda u, _: (jnp.sin(u), None), u, length=999)[0]
    )
    loss = jax.jit(lambda u: jnp.tanh(solve(u) * u).sum())

    def sines(*jits):
        """How often the last of some runners compiles the loop, which a foreign jit repeats."""
        xla.forget()
        for jit in jits:
            xla.modules.clear()
            jit(jax.grad(loss))(jnp.ones(37))
        return sum(text.count("stablehlo.sine") for _, text in xla.modules)

    def orchestrated(f):
        return devplace.orchestrate(jax.jit(f))

    assert sines(devplace.jit) == sines(jax.jit, orchestrated) == 1
    assert sines(jax.jit) == sines(devplace.jit, jax.jit) == 2


def test_equal_jits_of_one_function_share_their_work_and_let_it_go(xla):
    traces = []
    f = devplace.on("cpu")(lambda x: traces.append(None) or jnp.log1p(x))
    for _ in range(3):
        devplace.jit(f)(X)
    assert len(traces) == len(xla.modules) == 1
    devplace.jit(f).clear_cache()
    devplace.jit(f)(X)
    devplace.jit(f, device="cpu")(X)
    assert len(traces) == 3
    alive = weakref.ref(f)
    del f
    gc.collect()
    assert alive() is None


def test_scipy_on_a_tracer_points_to_nojit():
    def in_a_block(x):
        with devplace.on("cpu"):
            return devplace.on("cpu")(scipy.special.struve)(0, x)

    with pytest.raises(jax.errors.TracerArrayConversionError) as caught:
        devplace.jit(in_a_block)(X)
    assert str(caught.value).count("devplace.nojit") == 1
