"""Streamed weights stay streamed under `grad`, however the layers and their loop are written."""

import contextlib

import jax
import jax.numpy as jnp
import networks
import numpy as np
import pytest
from jax import lax
from networks import DEPTH, LAYER, WIDTH
from support import assert_same, away, normal

import devplace
from devplace._run import launch

FORMS = [(layer, networks.scan) for layer in networks.LAYERS]
FORMS += [(networks.plain, stack) for stack in networks.STACKS[1:]]
FORMS += [(networks.adapted, networks.unrolled), (networks.skipped, networks.nested)]
WAYS = {
    "home": ("home", lambda home: {}),
    "device": ("default", lambda home: {"device": home}),
    "from the cpu": ("default", lambda home: {}),
    "in a region": ("default", lambda home: {"device": home}),
}


def name(value):
    return getattr(value, "__name__", None)


def arguments(cpu):
    return jax.device_put(normal(DEPTH, WIDTH, WIDTH) / 12, cpu), normal(2, WIDTH)


def loss(layer, stack, target=None):
    fetch = (lambda w: devplace.transfer(w, target)) if target else (lambda w: w)
    return lambda ws, x: stack(layer, ws, x, fetch).sum()


# Each form is differentiated for the weights in some ways, and with frozen weights in the others.
CASES = [(*form, way, (i + j) % 2) for i, form in enumerate(FORMS) for j, way in enumerate(WAYS)]


@pytest.mark.parametrize(("layer", "stack", "way", "argnum"), CASES, ids=name)
@pytest.mark.quick_every(23)
def test_streaming_survives_a_gradient(layer, stack, way, argnum, home, cpu):
    (target, options), (ws, x) = WAYS[way], arguments(cpu)
    streamed = loss(layer, stack, target)
    streamed = devplace.on(home)(streamed) if way == "in a region" else streamed
    f = devplace.jit(jax.grad(streamed, argnum), **options(home))
    assert f.plan(ws, x).peak_bytes[home] < DEPTH * LAYER / 2
    got, want = f(ws, x), jax.jit(jax.grad(loss(layer, stack), argnum))(np.asarray(ws), x)
    scale = float(jnp.abs(want).max())
    assert scale > 0
    assert_same(np.asarray(got) / scale, np.asarray(want) / scale, 1e-2)


@pytest.mark.parametrize("layer", [networks.plain, networks.fused, networks.reused], ids=name)
def test_frozen_weights_are_fetched_once_in_each_pass(layer, home, cpu):
    plan = devplace.jit(jax.grad(loss(layer, networks.scan, "home"), 1)).plan(*arguments(cpu))
    assert [(t.nbytes, t.destination) for t in plan.transfers] == [(LAYER, home)] * 2


@pytest.mark.parametrize(
    "layer", [networks.normalized, networks.adapted, networks.skipped], ids=name
)
@pytest.mark.quick_every(2)
def test_a_gradient_around_the_jit_keeps_no_weights_either(layer, home, cpu, monkeypatch):
    plans, split = [], launch.split
    monkeypatch.setattr(launch, "split", lambda *args: plans.append(split(*args)) or plans[-1])
    _, backward = jax.vjp(devplace.jit(loss(layer, networks.scan, "home")), *arguments(cpu))
    kept = [x for x in jax.tree.leaves(backward) if x.devices() == {home}]
    assert 0 < sum(x.nbytes for x in kept) < 2 * LAYER
    ws, x = arguments(cpu)
    assert_same(
        backward(1.0), jax.grad(loss(layer, networks.scan), (0, 1))(np.asarray(ws), x), 1e-3
    )
    assert max(plan.peak_bytes[home] for plan in plans) < DEPTH * LAYER / 2


def test_a_region_that_is_run_again_stays_apart_from_its_derivative(cpu):
    def f(w, x, on, fetch):
        w = fetch(w)
        with on:
            w = jnp.sin(w)
        return (w * (w @ x)).sum()

    w, x = normal(5, 5), normal(5, 5, seed=1)
    fetch = lambda w: devplace.transfer(w, "home")  # noqa: E731
    placed = devplace.jit(lambda w, x: f(w, x, devplace.on("default"), fetch))
    want = jax.grad(f, (0, 1))(w, x, contextlib.nullcontext(), lambda w: w)
    assert_same(jax.grad(placed, (0, 1))(jax.device_put(w, cpu), x), want)


def test_weights_that_are_fetched_before_a_loop_are_not_fetched_in_it(home, cpu):
    def recurrent(ws, x):
        first, second = (devplace.transfer(w, "home") for w in ws)
        return lax.fori_loop(0, 9, lambda _, h: jnp.tanh(h @ first) @ second, x).sum()

    ws, x = arguments(cpu)
    assert len(devplace.jit(jax.grad(recurrent, 1)).plan([ws[0], ws[1]], x).transfers) == 2


def step(h, w):
    return jnp.tanh(h * w) + jnp.sin(h) / 9


def skip(h, w):
    return -h


def round_trip(h, w):
    return devplace.transfer(devplace.transfer(h, "cpu"), "home") * w


parked = devplace.on("home", residuals="cpu")
PARKS = {
    "around a cond": parked(lambda h, w: lax.cond(h[0, 0] > 0, step, skip, h, w)),
    "in an arm": lambda h, w: lax.cond(h[0, 0] > 0, parked(step), skip, h, w),
    "a round trip": round_trip,
    "a round trip in an arm": lambda h, w: lax.cond(h[0, 0] > 0, round_trip, skip, h, w),
}


@pytest.mark.parametrize("form", PARKS)
@pytest.mark.quick_every(2)
def test_parked_activations_are_stacked_on_the_cpu(form, home):
    def network(ws, x):
        return lax.scan(lambda h, w: (PARKS[form](h, w), None), x, ws)[0].sum()

    ws, x, f = 1 + normal(DEPTH, WIDTH) / 9, normal(WIDTH, WIDTH), devplace.jit(jax.grad(network))
    assert f.plan(ws, x).peak_bytes[home] < DEPTH * LAYER / 2
    with devplace.override({"cpu": "home"}):
        want = devplace.jit(jax.grad(network))(ws, x)
    assert_same(f(ws, x), want, 1e-3)


def test_a_stack_that_only_the_cpu_reads_is_filled_there():
    def f(h):
        def step(h, _):
            square = h * h
            return jnp.tanh(away(square)), square

        return devplace.on("cpu")(jnp.sum)(lax.scan(step, h, length=7)[1])

    assert (7, 5) not in [t.aval.shape for t in devplace.jit(f).plan(jnp.ones(5)).transfers]


def test_a_backward_pass_of_its_own_fetches_each_weight_when_it_is_needed(home, monkeypatch):
    def loss(ws, h):
        for w in ws:
            h = jnp.tanh(h @ devplace.transfer(w, "home"))
        return h.sum()

    plans, split = [], launch.split
    monkeypatch.setattr(launch, "split", lambda *args: plans.append(split(*args)) or plans[-1])
    ws = devplace.transfer([normal(128, 128, seed=i) / 12 for i in range(12)], "cpu")
    jax.grad(devplace.jit(loss), 1)(ws, normal(2, 128))
    forward, backward = (plan.peak_bytes[home] / ws[0].nbytes for plan in plans)
    assert forward < 4 and backward < 4


def test_an_activation_of_a_layers_size_is_not_taken_for_its_gradient(cpu):
    def loss(ws, h):
        skips = []
        for w in ws[:5]:
            skips.append(h := jnp.tanh(h @ devplace.transfer(w, "home")))
        for w in ws[5:]:
            h = jnp.tanh((h + skips.pop()) @ devplace.transfer(w, "home"))
        return h.sum()

    ws = jax.device_put([normal(WIDTH, WIDTH)] * 10, cpu)
    plan = devplace.jit(jax.grad(loss)).plan(ws, normal(WIDTH, WIDTH))
    assert sum(t.destination == cpu for t in plan.transfers) == len(ws)


def test_the_gradients_of_a_layer_with_many_weights_cross_once(cpu):
    def loss(ws, h):
        for w in devplace.transfer(ws, "home"):
            h = jnp.tanh(h @ w)
        return h.sum()

    ws = jax.device_put([normal(WIDTH, WIDTH)] * 12, cpu)
    plan = devplace.jit(jax.grad(loss)).plan(ws, normal(64, WIDTH))
    assert sum(t.destination == cpu for t in plan.transfers) == len(ws)


def test_a_trip_with_a_few_weights_and_parked_values_is_one_segment_at_home(home, cpu):
    @parked
    def layer(h, ws):
        for w in devplace.transfer(ws, "home"):
            h = jnp.sin(h @ w) * jnp.sin(h @ w[:, :1])
        return jnp.cumsum(h, 0), None

    ws = jax.device_put([normal(3, WIDTH, WIDTH)] * 3, cpu)
    f = devplace.jit(jax.grad(lambda x, ws: lax.scan(layer, x, ws)[0].sum()))
    plan = f.plan(normal(WIDTH, WIDTH), ws)
    loops = [row["bodies"][0] for row in plan.to_dict()["steps"] if row["kind"] == "loop"]
    devices = [[row["device"] for row in body if row["kind"] == "segment"] for body in loops]
    there, here = "cpu:0", plan.home.site.name
    assert devices == [[there, here, there], [there, here]]
