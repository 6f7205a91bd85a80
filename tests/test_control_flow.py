import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support import X, assert_same, away, check, each_of, everywhere, live_bytes, total

import devplace
from devplace._split.cut import steps


def scan(f, **options):
    return lambda x: lax.scan(lambda c, a: (f(c + a), jnp.tanh(c) * x[0]), x[1], x, **options)


def nested(f):
    def step(c, a):
        return lax.fori_loop(0, 2, lambda i, c: lax.cond(i == 0, f, jnp.tanh, c * a), c), c

    return lambda x: lax.scan(step, x[0], x)[1]


def newton(f):
    def solve(g, guess):
        return lax.fori_loop(0, 12, lambda _, y: y - g(y) * (1 + y), guess)

    return lambda x: lax.custom_root(lambda y: f(y) - x[0], x[1], solve, lambda g, y: y / g(1.0))


DIFFERENTIABLE = {
    "scan": scan,
    "reversed and unrolled": lambda f: scan(f, reverse=True, unroll=3),
    "empty": lambda f: lambda x: (f(x), lax.scan(lambda c, a: (f(c), a), x, x[:0])),
    "rotating carry": lambda f: (
        lambda x: lax.fori_loop(0, 4, lambda i, c: (c[2], f(c[0]), c[1] * 2), (x, x, x))
    ),
    "constant output": lambda f: lambda x: lax.scan(lambda c, _: (f(c) + 1, (1.0, x)), x, length=2),
    "switch": lambda f: (
        lambda x: [lax.switch(i, [jnp.tanh, f, lambda y: y], x) for i in (-1, 1, 7)]
    ),
    "nested": nested,
    "cg": lambda f: (
        lambda x: jax.scipy.sparse.linalg.cg(lambda v: jnp.tanh(x) * v + f(x) * v, x)[0]
    ),
    "custom_root": newton,
}
VALUE_ONLY = {
    "while": lambda f: lambda x: lax.while_loop(lambda c: c.sum() > 2, f, x),
    "no trips": lambda f: lambda x: lax.while_loop(lambda c: c.sum() < 0, f, x),
    "region in the test": lambda f: (
        lambda x: lax.while_loop(lambda c: f(c[0]) < 2, lambda c: c * 2, x)
    ),
    "batched while": lambda f: jax.vmap(lambda x: lax.while_loop(lambda c: c > 0.6, f, x)),
    "batched cond": lambda f: jax.vmap(lambda x: lax.cond(x > 1, f, jnp.tanh, x)),
    "platform_dependent": lambda f: lambda x: lax.platform_dependent(x, tpu=jnp.sin, default=f),
}


@each_of(
    owner=["devplace.jit", "jax.jit", "jax.jit of devplace.jit"],
    name=[*DIFFERENTIABLE, *VALUE_ONLY],
)
@pytest.mark.quick_every(4)
def test_mixed_control_flow(owner, name, xla):
    def program(on):
        f = (DIFFERENTIABLE | VALUE_ONLY)[name](on("cpu")(jnp.log1p))
        return f if name in VALUE_ONLY else lambda x: (f(x), jax.grad(total(f))(x))

    run = {"devplace.jit": devplace.jit, "jax.jit": jax.jit}.get(
        owner, lambda f: jax.jit(devplace.jit(f))
    )
    check(program, run, xla, tol=1e-3)
    assert bool(xla.where("callback")) == (owner != "devplace.jit")


@everywhere
def test_an_accelerator_region_in_a_cpu_loop(run, xla):
    def program(on):
        body = lambda _, c: jnp.log1p(on("default")(jnp.tanh)(c))  # noqa: E731
        return jax.grad(total(on("cpu")(lambda x: lax.fori_loop(0, 3, body, x))))

    check(program, run, xla)


@pytest.mark.slow
def test_gmres_with_a_placed_operator(xla):
    def program(on):
        def f(x):
            operator = on("cpu")(lambda v: jnp.log1p(x) * v + 0.1 * v[::-1])
            return jax.scipy.sparse.linalg.gmres(operator, x, restart=4)[0]

        return f

    check(program, devplace.jit, xla, tol=1e-3)
    assert not xla.where("callback")


def test_a_long_loop_is_compiled_once_and_holds_nothing(xla):
    seen = []

    def note(i):
        if i in (10, 400):
            seen.append(live_bytes())
        return i

    def step(i, c):
        return jnp.tanh(away(c)) + 0 * devplace.nojit(note, result=lambda i: i)(i)

    devplace.jit(lambda x: lax.fori_loop(0, 500, step, x))(jnp.ones(1000)).block_until_ready()
    assert seen[0] == seen[1]
    assert len(xla.modules) < 15


def test_stacked_outputs_are_updated_in_place():
    def f(x):
        return lax.scan(lambda c, _: (jnp.tanh(away(c)), (c, away(c))), x, length=5)[1]

    (loop,) = [s for s in devplace.jit(f).plan(X).main.steps if isinstance(s, steps.Repeat)]
    donated = [
        s.segment.inputs[i].aval.shape
        for s in loop.body.steps
        if isinstance(s, steps.Run)
        for i in s.donated
    ]
    assert donated.count((5, 4)) == 2


def test_a_pipelined_loop_keeps_its_trips_apart():
    w, xs = jnp.eye(256) * 0.5, np.random.default_rng(0).random((5, 256, 256), np.float32)

    def f(xs, w):
        return lax.scan(lambda c, x: (c + 1, away(x @ w) + c), 0.0, xs, reverse=True)[1]

    assert_same(
        devplace.jit(f)(xs, w), np.log1p(xs / 2) + np.arange(5, dtype=np.float32)[::-1, None, None]
    )


def test_what_crossed_in_a_scan_does_not_cross_again_as_a_residual(xla):
    def program(on):
        def step(c, _):
            return jnp.tanh(on("cpu")(jnp.log1p)(c) * on("cpu")(lambda c: c * c)(c)), None

        return jax.grad(lambda x: lax.scan(step, x, length=7)[0].sum())

    check(program, devplace.jit, xla)
    plan = devplace.jit(program(devplace.on)).plan(jnp.asarray(X))
    assert {t.nbytes for t in plan.transfers} == {X.nbytes}
