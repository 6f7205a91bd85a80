"""Streaming does not depend on how a program is spelt."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import spellings
from jax import lax
from spellings import DEPTH, LAYER, WIDTH, Spelling
from support import assert_same, normal

import devplace
from devplace._split.place import follow, settle
from devplace.testing import assert_runs_on


def fetch(x):
    return devplace.transfer(x, "home")


def park(x):
    return devplace.transfer(x, "cpu")


@pytest.fixture(scope="module")
def plain():
    """Weights, a batch, and plain JAX's loss and gradients for them."""
    ws, x = np.asarray(normal(DEPTH, WIDTH, WIDTH)) / 12, np.asarray(normal(2, WIDTH))
    return ws, x, jax.jit(jax.value_and_grad(spellings.plain_loss, (0, 1)))(ws, x)


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.quick_every(3)
def test_any_spelling_holds_a_few_layers(seed, plain, xla, home, cpu):
    spelling, (ws, x, (value, gradients)) = Spelling.drawn(seed), plain
    args = jax.device_put(spelling.arranged(ws), cpu), jnp.asarray(x)
    f = devplace.jit(jax.value_and_grad(spelling.loss, spelling.argnum))
    got, gradient = f(*args)
    assert f.plan(*args).peak_bytes[home] < DEPTH * LAYER / 2, spelling
    assert xla.at_home() and home not in xla.where(f"{DEPTH}x{WIDTH}x{WIDTH}"), spelling
    assert {g.device for g in jax.tree.leaves(gradient)} == {(cpu, home)[spelling.argnum]}
    assert_same((got, np.asarray(gradient)), (value, gradients[spelling.argnum]), 1e-2)


def test_a_new_axis_before_a_fetch_does_not_keep_separate_layers(plain, home, cpu):
    spelling = Spelling("listed", "brackets", "new axis", "nothing", "nothing", "square", 1)
    ws, x = jax.device_put([*plain[0][:5]], cpu), plain[1]
    plan = devplace.jit(jax.grad(spelling.loss, 1)).plan(ws, x)
    assert sum(t.destination == home and t.nbytes == LAYER for t in plan.transfers) == 5 + 4


def test_the_layers_that_the_activations_chose_are_fetched_again(xla, home):
    def loss(x, ws, fetch):
        return lax.fori_loop(0, 5, lambda _, h: jnp.tanh(h @ fetch(ws[h.argmax() % 7])), x).sum()

    x, ws = normal(WIDTH), normal(7, WIDTH, WIDTH) / 12
    stored = park(ws)
    xla.forget()
    got = devplace.jit(jax.grad(lambda x, ws: loss(x, ws, fetch)))(x, stored)
    assert xla.at_home() and home not in xla.where(f"[57]x{WIDTH}x{WIDTH}")
    assert_same(got, jax.grad(loss)(x, ws, spellings.same))


def test_weights_are_dequantised_where_they_are_kept_and_activations_are_not(xla, home, cpu):
    def f(codes, scales, x):
        layer = lambda h, w: (jnp.tanh(h @ fetch(w[0] * jnp.log1p(w[1]))), None)  # noqa: E731
        return lax.scan(layer, jnp.expm1(x), (codes, scales))[0]

    codes, scales = np.ones((7, 8, 8), np.int8), np.ones((7, 8), np.float32)
    x = np.zeros((4096, 8), np.float32)
    plan = devplace.jit(f).plan(codes, scales, x)
    devplace.jit(f)(codes, scales, x)
    assert xla.on_cpu() and xla.at_home() and xla.at_home("exponential_minus_one")
    assert [t.aval.shape for t in plan.transfers if t.destination == home] == [(8, 8)]


def test_an_annotation_keeps_light_work_off_the_cpu(xla, home):
    f = devplace.jit(lambda w: fetch(devplace.on(home)(jnp.tanh)(w)), device=home)
    f(park(normal(WIDTH, WIDTH)))
    assert xla.at_home()


def test_such_work_still_takes_frozen_layers_one_at_a_time(xla, home):
    def loss(x, ws):
        layer = lambda h, w: h @ fetch(devplace.on(home)(jnp.tanh)(w))  # noqa: E731
        return lax.scan(lambda h, w: (layer(h, w), None), x, ws)[0].sum()

    x, ws = normal(2, WIDTH), park(normal(7, WIDTH, WIDTH) / 12)
    xla.forget()
    got = devplace.jit(jax.grad(loss), device=home)(x, ws)
    assert xla.at_home() and home not in xla.where(f"7x{WIDTH}x{WIDTH}")
    assert_same(got[0], np.linalg.multi_dot([*np.tanh(np.asarray(ws))]).sum(1), 1e-3)


def test_arithmetic_on_constants_joins_the_gradients_on_the_cpu(home):
    """Optax's norm adds the squares of the imaginary parts, which are zeros."""

    def norm(ws, x):
        layer = lambda _, h, w: jnp.tanh(h @ fetch(w))  # noqa: E731
        gradients = jax.grad(lambda ws: spellings.listed(layer, None, ws, x).sum())(ws)
        return sum((g.real**2 + g.imag**2).sum() for g in gradients)

    plan = devplace.jit(norm).plan(park([normal(WIDTH, WIDTH)] * 6), normal(2, WIDTH))
    assert sum(t.source == home and t.nbytes == LAYER for t in plan.transfers) == 6


def test_a_buffer_that_a_loop_sometimes_fills_waits_on_the_cpu(xla, home, cpu):
    def snapshots(y, send):
        def trip(i, state):
            y, buffer = state
            write = lambda: buffer.at[i // 3].set(send(y))  # noqa: E731
            return jnp.tanh(y), lax.cond(i % 3 == 0, write, lambda: buffer)

        return lax.fori_loop(0, 20, trip, (y, jnp.full((7, 13), -1.0)))[1]

    got = devplace.jit(lambda y: snapshots(y, park))(normal(13))
    assert got.device == cpu and xla.at_home() and home not in xla.where("7x13")
    assert_same(got, snapshots(normal(13), spellings.same))


def test_a_table_is_updated_in_place_though_a_row_of_it_is_fetched(home, cpu):
    @devplace.jit(donate_argnums=0, device=home)
    def step(table, i):
        return table.at[i].set(park(jnp.tanh(fetch(table[i]))))

    table = jax.device_put(normal(500, 64), cpu) + 1
    want, address = np.tanh(np.asarray(table + 0)[9]), table.unsafe_buffer_pointer()
    table = step(table, 9)
    assert table.unsafe_buffer_pointer() == address
    assert_same(np.asarray(table)[9], want)


@pytest.mark.parametrize("walker", [follow._Follower, settle._Settler])
def test_nested_loops_are_not_gone_through_twice_for_each_level(walker, monkeypatch, home):
    def nest(x, depth):
        if not depth:
            return jnp.tanh(x)
        return lax.scan(lambda x, _: (park(nest(fetch(x), depth - 1)), None), x, length=1)[0]

    visits, real = [], walker._loop
    monkeypatch.setattr(walker, "_loop", lambda *args: visits.append(1) or real(*args))
    devplace.jit(lambda x: nest(x, 10), device=home).plan(np.ones(3))
    assert 10 <= len(visits) <= 10 * 11 / 2


def outer(h):
    return jnp.outer(h[0], h[1])


# Each takes a fetch, an annotation for home, the activations and a layer.
UNUSUAL = {
    "heavy work first": lambda fetch, on, h, w: h @ fetch(w @ w.T),
    "annotated work first": lambda fetch, on, h, w: h @ fetch(on(jnp.tanh)(w)),
    "device_put": lambda fetch, on, h, w: h @ jax.device_put(w, jax.devices()[0]),
    "mixed with activations": lambda fetch, on, h, w: h @ (fetch(w) + outer(h) ** 2 / 99),
    "work after": lambda fetch, on, h, w: h @ jnp.tanh(fetch(w)),
}


def network(layer, loop, fetch, on):
    step = lambda _, h, w: jnp.tanh(layer(fetch, on, h, w))  # noqa: E731
    return lambda ws, x: loop(step, None, ws, x).sum()


def assert_streams(program, layer, loop, plain, home, cpu):
    """`program(loss, on_cpu, park)` holds a few layers, and gives what plain JAX does."""
    ws, x = plain[0] if loop is spellings.scanned else [*plain[0]], plain[1]
    placed = program(network(layer, loop, fetch, devplace.on(home)), devplace.on("cpu"), park)
    f, same, args = devplace.jit(placed, device=home), spellings.same, (jax.device_put(ws, cpu), x)
    assert f.plan(*args).peak_bytes[home] < 0.7 * DEPTH * LAYER
    want = jax.jit(program(network(layer, loop, same, same), same, same))(ws, x)
    assert_same(np.asarray(f(*args)), np.asarray(want), 1e-2)


@pytest.mark.parametrize("loop", [spellings.scanned, spellings.listed])
@pytest.mark.parametrize("layer", [*UNUSUAL][:4])
@pytest.mark.quick_every(5)
def test_a_training_step_streams_whatever_is_around_the_fetch(layer, loop, plain, home, cpu):
    def step(loss, on_cpu, park):
        update = on_cpu(lambda ws, gs: jax.tree.map(lambda w, g: w / 99 - g, ws, gs))
        return lambda ws, x: park(update(ws, jax.grad(loss)(ws, x)))

    assert_streams(step, UNUSUAL[layer], loop, plain, home, cpu)


@pytest.mark.parametrize("loop", [spellings.scanned, spellings.listed])
@pytest.mark.quick_every(2)
def test_a_gradient_penalty_streams_with_work_after_the_fetch(loop, plain, home, cpu):
    def penalty(loss, *_):
        return jax.grad(lambda ws, x: (jax.grad(loss, 1)(ws, x) ** 2).sum())

    assert_streams(penalty, UNUSUAL["work after"], loop, plain, home, cpu)


def by_rows(layer):
    return spellings.WRAPPERS["by rows"](layer)


def fetching(layer):
    return lambda h, w: layer(h, fetch(w))


def dense(h, w):
    return jnp.tanh(h @ w)


def in_turn(layer):
    return lambda h, ws: functools.reduce(layer, ws, h)


def test_a_loop_in_each_layer_has_its_fetch_in_front_of_it(plain, home, cpu):
    ws, x = jax.device_put([*plain[0]], cpu), plain[1]
    f = devplace.jit(in_turn(by_rows(fetching(dense))))
    plan = f.plan(x, ws)
    assert plan.peak_bytes[home] < 5 * LAYER
    assert sum(t.destination == home and t.nbytes == LAYER for t in plan.transfers) == DEPTH
    assert_same(f(x, ws), in_turn(dense)(x, plain[0]), 1e-2)


NESTINGS = {
    "checkpoint": in_turn(fetching(jax.checkpoint(dense))),
    "two checkpoints": jax.checkpoint(in_turn(fetching(jax.checkpoint(dense)))),
    "a branch": in_turn(
        fetching(spellings.WRAPPERS["cond"](lambda h, w: dense(h, jnp.flip(w)[::-1, ::-1])))
    ),
    "a loop that parks": in_turn(fetching(devplace.on("home", residuals="cpu")(by_rows(dense)))),
}


@pytest.mark.parametrize("nesting", NESTINGS)
def test_a_layer_is_fetched_again_for_whatever_reads_it_later(nesting, plain, home, cpu):
    ws, x = jax.device_put([*plain[0][:12]], cpu), plain[1]
    f = devplace.jit(jax.grad(lambda x, ws: NESTINGS[nesting](x, ws).sum()))
    assert f.plan(x, ws).peak_bytes[home] < 6 * LAYER
    assert_same(f(x, ws), jax.grad(lambda x: in_turn(dense)(x, plain[0][:12]).sum())(x), 1e-2)


def scanned_loss(ws, x):
    return lax.scan(lambda h, w: (dense(h, fetch(w)), None), x, ws)[0].sum()


def test_heavy_work_before_the_fetches_in_a_loop_takes_one_layer_at_a_time(plain, home, cpu):
    ws, x = jax.device_put([*plain[0]], cpu), plain[1]
    f = devplace.jit(by_rows(in_turn(lambda h, w: dense(h, fetch(w @ w.T)))), device=home)
    assert f.plan(x, ws).peak_bytes[home] < 0.7 * DEPTH * LAYER
    assert_same(f(x, ws), in_turn(lambda h, w: dense(h, w @ w.T))(x, plain[0]), 1e-2)


def test_a_gradient_between_two_jits_streams(plain, home, cpu):
    plan = devplace.jit(jax.grad(devplace.jit(scanned_loss), 1)).plan(park(plain[0]), plain[1])
    assert plan.peak_bytes[home] < 5 * LAYER


ON_THE_STACK = {
    "a map first": lambda ws, x: scanned_loss(lax.map(jnp.sin, ws), x),
    "a loop beside": lambda ws, x: scanned_loss(ws, x) + spellings.PENALTIES["loop"](ws),
    "a factor for each": lambda ws, x: scanned_loss(ws, x) + (ws**2).sum((1, 2)) @ x[0, :DEPTH],
}


@pytest.mark.parametrize("loss", ON_THE_STACK)
def test_light_work_on_a_whole_stack_runs_where_it_waits(loss, plain, xla, home, cpu):
    ws, x = park(plain[0]), plain[1]
    xla.forget()
    gradient = devplace.jit(jax.grad(ON_THE_STACK[loss]))(ws, x)
    assert xla.at_home() and xla.where(f"{DEPTH}x{WIDTH}x{WIDTH}") == {cpu}
    assert gradient.device == cpu


def test_a_long_loop_or_a_batch_does_not_follow_the_weights_to_the_cpu(home):
    def f(w, h):
        long = lax.fori_loop(0, 10_000, lambda _, total: total + jnp.tanh(w * total).sum(), 1.0)
        return h @ fetch(w), long, jnp.arctan2(h[:, :, None], w).sum(1)

    args = park(normal(WIDTH, WIDTH) / 99), normal(2, WIDTH)
    plan = devplace.jit(f, device=home).plan(*args)
    assert_runs_on(plan, "scan", home)
    assert_runs_on(plan, "atan2", home)


def test_fetches_that_jax_moves_out_of_a_loop_go_back_in(plain, home, cpu):
    spelling = Spelling("listed_by_rows", "brackets", "nothing", "nothing", "nothing", "square", 1)
    plan = devplace.jit(jax.grad(spelling.loss, 1)).plan(jax.device_put([*plain[0]], cpu), plain[1])
    assert plan.peak_bytes[home] < DEPTH * LAYER / 2
