"""One planner: annotations beside a budget, what is computed again, and the search."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support import assert_same, normal

import devplace
from devplace._run import budgets
from devplace.testing import assert_runs_on

WIDTH, DEPTH = 128, 24
LAYER = WIDTH * WIDTH * 4
parking = devplace.on("home", residuals="cpu")


def dense(h, w):
    return jnp.tanh(h @ w)


def scanned(layer, ws, h):
    return lax.scan(lambda h, w: (layer(h, w), None), h, ws)[0]


def listed(layer, ws, h):
    return functools.reduce(layer, ws, h)


def moved(plan):
    return plan.to_dict()["traffic"]["nbytes"]


def shape(*sizes):
    return jax.ShapeDtypeStruct(sizes, "float32")


ANNOTATIONS = {
    "a transfer": lambda h, w: dense(h, devplace.transfer(w, "default")),
    "home": devplace.on("home")(dense),
    "residuals": parking(dense),
}


@pytest.mark.parametrize("name", ANNOTATIONS)
@pytest.mark.parametrize("loop", [scanned, listed])
@pytest.mark.quick_every(4)
def test_an_annotation_does_not_defeat_the_budget(loop, name, xla, home):
    ws, x = np.asarray(normal(DEPTH, WIDTH, WIDTH)) / 11, normal(WIDTH, WIDTH)
    ws = ws if loop is scanned else [*ws]
    want = jax.jit(jax.grad(lambda ws: loop(dense, ws, x).sum()))(ws)
    xla.forget()
    gradient = jax.grad(lambda ws, x: loop(ANNOTATIONS[name], ws, x).sum())
    f, ws = devplace.jit(gradient, max_bytes=14 * LAYER), devplace.transfer(ws, "cpu")
    assert_same(f(ws, x), want, 1e-2)
    assert f.plan(ws, x).peak_bytes[home] <= 14 * LAYER and xla.at_home("stablehlo.dot_general")


@pytest.mark.parametrize("loop", [scanned, listed])
@pytest.mark.quick_every(2)
def test_a_residual_that_is_too_large_to_park_is_computed_again_in_tiles(loop, home):
    def attend(h, w):
        return jax.nn.softmax(h @ w @ h.T) @ h

    def gradient(layer):
        return jax.grad(lambda ws, x: (loop(layer, ws, x) ** 2).sum())

    ws, x, scores = normal(2, 8, 8) / 8, normal(1024, 8), 4 * 1024**2
    f = devplace.jit(gradient(parking(attend)), max_bytes=scores // 5)
    assert_same(f(ws, x), jax.jit(gradient(attend))(ws, x), 1e-3)
    plan = f.plan(ws, x)
    assert plan.peak_bytes[home] <= scores // 5 and 0 < moved(plan) < scores // 4


def test_under_a_budget_a_transfer_of_all_the_weights_waits_for_their_readers(home):
    f = lambda ws, x: listed(dense, devplace.transfer(ws, "home"), x)  # noqa: E731
    plan = devplace.jit(f, max_bytes=5 * LAYER).plan([shape(WIDTH, WIDTH)] * 12, shape(4, WIDTH))
    assert plan.peak_bytes[home] <= 5 * LAYER and moved(plan) // LAYER == 12


@pytest.mark.parametrize("repeated", [False, True])
def test_results_that_do_not_all_fit_stay_on_the_cpu(repeated, cpu):
    def f(x):
        return [x + 1] * 10 if repeated else [devplace.on("cpu")(jnp.sin)(x + i) for i in range(10)]

    x = np.ones(8192, "f")
    results = devplace.jit(f, max_bytes=7 * x.nbytes)(x)
    assert {y.device for y in results} == {cpu}
    assert_same(results[9], jnp.asarray(x + 1 if repeated else np.sin(x + 9)))


def block(h, w):
    """Its rows interact, so tiles alone would have to compute much of it again."""
    return h + jax.nn.gelu((h - h.mean(0)) @ w[0]) @ w[1]


@pytest.mark.parametrize("loop", [scanned, listed])
def test_products_are_repeated_if_that_is_quicker_than_the_link(loop, home):
    h, ws = normal(1024, 32), (normal(12, 32, 128) / 6, normal(12, 128, 32) / 50)
    ws = ws if loop is scanned else [*zip(*ws, strict=True)]
    gradient = jax.grad(lambda h, ws: (loop(block, ws, h) ** 2).sum())
    f = devplace.jit(gradient, max_bytes="6MB")
    assert f.plan(h, ws).peak_bytes[home] <= 6e6 and moved(f.plan(h, ws)) == 0
    assert_same(f(h, ws), jax.jit(gradient)(h, ws), 1e-3)
    with devplace.speeds(link=1e12, latency=0, home_flops=1e9):
        assert moved(f.plan(h, ws)) > 0


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("length", [101, 144])
@pytest.mark.quick_every(3)
def test_a_long_loop_keeps_one_state_for_each_block(length, reverse, home):
    def loss(u, forcing):
        def step(state, force):
            u, key = state
            key, used = jax.random.split(key)
            u += 0.1 * jnp.tanh(jnp.roll(u, 1, 0) - u) * jax.random.uniform(used) * force
            return (u, key), u.mean()

        (u, _), means = lax.scan(step, (u, jax.random.key(1)), forcing, reverse=reverse)
        return (u**2).sum() + means @ forcing

    args, gradient = (normal(64, 64), normal(length)), jax.value_and_grad(loss, (0, 1))
    f = devplace.jit(gradient, max_bytes=48 * args[0].nbytes)
    assert f.plan(*args).peak_bytes[home] <= 48 * args[0].nbytes and moved(f.plan(*args)) == 0
    assert_same(f(*args), jax.jit(gradient)(*args), 1e-3)


@pytest.mark.parametrize("start", [jnp.asarray, np.asarray])
def test_work_does_not_follow_its_own_history_to_the_cpu(start, home):
    def history(u):
        return lax.scan(lambda u, _: (u + 0.1 * jnp.tanh(jnp.roll(u, 1, 0) - u), u), u, length=50)

    u = start(normal(WIDTH, WIDTH))
    for f in history, jax.grad(lambda u: (history(u)[0] ** 2).sum()):
        assert_runs_on(devplace.jit(f, max_bytes=15 * u.nbytes).plan(u), "tanh", home)


def squared(x):
    return lax.scan(lambda x, _: (jnp.tanh(x @ x), None), x, length=16)[0]


@jax.custom_vjp
def with_a_rule(x):
    return squared(x)


with_a_rule.defvjp(lambda x: jax.vjp(squared, x), lambda pullback, g: pullback(g))


def gradient_of(f):
    return jax.grad(lambda x: f(x).sum())


def descending(gradient):
    step = lambda state: (state[0] + 1, state[1] - gradient(state[1]) / 99)  # noqa: E731
    return lambda x: lax.while_loop(lambda state: state[0] < 2, step, (0, x))[1]


RESIDUALS = {
    "around a gradient": lambda on: on(gradient_of(squared)),
    "around an unrolled one": lambda on: on(
        gradient_of(lambda x: listed(lambda x, _: dense(x, x), range(16), x))
    ),
    "around a while loop": lambda on: on(descending(gradient_of(squared))),
    "in a while loop": lambda on: descending(gradient_of(on(squared))),
    "a jitted rule": lambda on: gradient_of(on(jax.jit(with_a_rule))),
    "an inner devplace.jit": lambda on: gradient_of(on(devplace.jit(squared))),
}


@pytest.mark.parametrize("name", RESIDUALS)
def test_residuals_are_parked_wherever_the_gradient_is_taken(name, home):
    x, f = normal(WIDTH, WIDTH) / 11, devplace.jit(RESIDUALS[name](parking))
    assert f.plan(x).peak_bytes[home] <= 12 * LAYER
    assert_same(f(x), jax.jit(RESIDUALS[name](lambda f: f))(x), 1e-2)


@pytest.mark.parametrize("is_placed", [True, False])
def test_a_step_whose_small_state_starts_on_the_cpu_is_planned_once(is_placed, monkeypatch):
    def step(ws, count, x):
        gradients = jax.grad(lambda ws: listed(dense, ws, x).sum())(ws)
        return [w - g for w, g in zip(ws, gradients, strict=True)], count + 1

    f = devplace.jit(step, max_bytes=9 * LAYER, donate_argnums=(0, 1))
    ws, x = devplace.transfer([np.zeros((WIDTH, WIDTH), "f")] * 8, "cpu"), normal(2, WIDTH)
    ws = f.place(ws, np.float32(0), x)[0] if is_placed else ws
    ws, count = f(ws, devplace.transfer(np.float32(0), "cpu"), x)
    monkeypatch.setattr(budgets.Search, "plan", lambda *_: pytest.fail("it was planned again"))
    assert f(ws, count, x)[1] == 2


def test_a_refusal_compiles_little_and_every_budget_from_the_one_it_names_does(xla):
    def f(ws, x):
        return jnp.linalg.cholesky(listed(dense, ws, x) + WIDTH * jnp.eye(WIDTH)).sum()

    args = [shape(WIDTH, WIDTH)] * 6, shape(WIDTH, WIDTH)
    with pytest.raises(devplace.PlacementError) as refusal:
        devplace.jit(f, max_bytes=1000).plan(*args)
    assert len(xla.modules) <= 20
    least = float(re.search(r'max_bytes="([\d.]+) kB"', str(refusal.value))[1]) * 1e3
    for factor in (1, 1.2, 1.5, 2, 3):
        assert devplace.jit(f, max_bytes=factor * least).plan(*args).max_bytes
    with pytest.raises(devplace.PlacementError):
        devplace.jit(f, max_bytes=0.9 * least).plan(*args)
