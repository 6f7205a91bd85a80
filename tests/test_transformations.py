import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import checkify, sparse
from support import EXPM1, LOG1P, X, assert_same, away, check, everywhere, live_bytes, total

import devplace

TRANSFORMATIONS = {
    "value_and_grad": lambda f: jax.value_and_grad(total(f)),
    "jvp": lambda f: lambda x: jax.jvp(f, (x,), (x,)),
    "hessian": lambda f: jax.hessian(total(f)),
    "grad_of_grad": lambda f: jax.grad(total(jax.grad(total(f)))),
    "linearize": lambda f: lambda x: jax.linearize(f, x)[1](x),
    "vmap_of_grad": lambda f: jax.vmap(jax.grad(f)),
    "checkpoint": lambda f: jax.grad(total(jax.checkpoint(f))),
    "saved_names": lambda f: jax.grad(
        total(jax.checkpoint(f, policy=jax.checkpoint_policies.everything_saveable))
    ),
}


@everywhere
@pytest.mark.parametrize("name", TRANSFORMATIONS)
@pytest.mark.quick_every(2)
def test_inside(name, run, xla, home):
    def program(on):
        return TRANSFORMATIONS[name](
            lambda x: jnp.tanh(on("cpu")(lambda y: jnp.log1p(y) * y)(jnp.tanh(x)))
        )

    assert all(y.devices() == {home} for y in jax.tree.leaves(check(program, run, xla)))


@pytest.mark.parametrize("name", TRANSFORMATIONS)
def test_outside(name, xla):
    def program(on):
        jit = devplace.jit if on is devplace.on else jax.jit
        return TRANSFORMATIONS[name](
            jit(lambda x: jnp.tanh(on("cpu")(lambda y: jnp.log1p(y) * y)(x)))
        )

    check(program, lambda f: f, xla)


@everywhere
@pytest.mark.parametrize("kind", ["jvp", "vjp"])
def test_custom_rules_run_in_the_region(kind, run, xla):
    if kind == "jvp":
        f = jax.custom_jvp(jnp.log1p)
        f.defjvp(lambda xs, ts: (f(*xs), ts[0] * jnp.expm1(xs[0])))
    else:
        f = jax.custom_vjp(jnp.log1p)
        f.defvjp(lambda x: (f(x), x), lambda x, g: (jnp.expm1(g * x),))
    check(lambda on: jax.value_and_grad(total(on("cpu")(f))), run, xla, pattern=f"{LOG1P}|{EXPM1}")


@everywhere
def test_custom_vmap(run, xla):
    def program(on):
        f = jax.custom_batching.sequential_vmap(on("cpu")(jnp.log1p))
        return lambda x: (f(x), jax.vmap(f)(x))

    check(program, run, xla)


@everywhere
def test_zero_tangents_stay_symbolic(run, xla):
    def program(on):
        def f(x):
            y, zeros = on("cpu")(jax.jit(lambda x: (jnp.log1p(x), jnp.zeros(4))))(x)
            return y**2 + jnp.sqrt(zeros)

        return lambda x: (jax.jacfwd(f)(x), jax.jacrev(f)(x))

    assert np.isfinite(check(program, run, xla)).all()


@everywhere
def test_named_axes(run, xla):
    def program(on):
        return jax.vmap(
            on("cpu")(lambda x: lax.psum(jnp.log1p(x), "i") * lax.axis_index("i")), axis_name="i"
        )

    check(program, run, xla)


@everywhere
def test_checkify(run):
    @devplace.on("cpu")
    def f(x):
        checkify.check(jnp.all(x < 2), "too large")
        return jnp.log1p(x)

    checked = run(checkify.checkify(f, checkify.all_checks))
    assert [str(checked(x)[0].get())[:3] for x in (X / 2, X, -X)] == ["Non", "too", "nan"]


def test_an_interpreter_that_knows_nothing_of_devplace_keeps_placement(xla):
    matrix = sparse.BCOO.fromdense(np.eye(4, dtype=np.float32))
    assert_same(devplace.jit(sparse.sparsify(lambda m, x: away(m @ x)))(matrix, X), np.log1p(X))
    assert xla.on_cpu()


def test_a_pullback_can_leave_devplace_jit(xla):
    _, pullback = devplace.jit(lambda x: jax.vjp(devplace.on("cpu")(lambda x: x[1:]), x))(X)
    assert_same(pullback(X[1:]), (np.array([0, *X[1:]], np.float32),))
    assert xla.on_cpu("stablehlo.pad")


def test_residuals_stay_where_they_were_made():
    wide = devplace.on("cpu")(lambda x: jnp.sin(x[:, None] * jnp.arange(1e5)).mean(1))
    before = live_bytes(jax.devices()[0].client)
    _, pullback = jax.vjp(devplace.jit(lambda x: jnp.tanh(wide(x))), X)
    assert live_bytes(jax.devices()[0].client) - before < 1000 < 1e6 < live_bytes("cpu")
    assert np.isfinite(pullback(X)[0]).all()


def test_the_backward_pass_has_the_forward_home(cpu1):
    _, pullback = jax.vjp(devplace.jit(devplace.on("cpu")(jnp.negative)), jax.device_put(X, cpu1))
    assert pullback(X)[0].devices() == {cpu1}


@everywhere
def test_a_float64_region_in_a_float32_program(run):
    @devplace.on("cpu")
    def f(x):
        with jax.enable_x64(True):
            x = x.astype(jnp.float64)
            return ((jnp.exp(x + 1e-9) - jnp.exp(x)) * 1e9).astype(jnp.float32)

    assert_same(run(jax.value_and_grad(total(f)))(X), (np.exp(X).sum(), np.exp(X)))


@everywhere
@pytest.mark.parametrize("x64", [False, True])
def test_every_kind_of_value_crosses_both_ways(x64, run):
    def f(on):
        def g(key, x, n):
            values = [
                jax.random.split(key),
                x > 1,
                x * 1j,
                x.astype(jnp.bfloat16),
                x[:0],
                n * 2.5,
                n + 1,
                x.astype(float) * (1 + 1j),
                x.astype(jnp.int8),
            ]
            return on("cpu")(lambda vs: [lax.optimization_barrier(v) for v in vs])(values)

        return g

    with jax.enable_x64(x64):
        args = jax.random.key(0), jnp.asarray(X), jnp.asarray(3)
        got, want = run(f(devplace.on))(*args), f(lambda _: lambda g: g)(*args)
        assert_same(got, want)
        assert [jax.typeof(y) for y in got] == [jax.typeof(y) for y in want]
