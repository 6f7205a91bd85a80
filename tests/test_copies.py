"""Weights that stay on the accelerator between calls, and the plans of a block's calls."""

import functools
import gc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import X, assert_same, away, refused

import devplace
from devplace._run import copies

WIDTH, DEPTH = 128, 24
LAYER = WIDTH * WIDTH * 4
BUDGET = 16 * LAYER
H = np.ones((4, WIDTH), np.float32)


def listed(ws, h):
    return functools.reduce(lambda h, w: jnp.tanh(h @ w), ws, h)


def expected(ws, h=H):
    return functools.reduce(lambda h, w: np.tanh(h @ np.array(w)), ws, h)


def on_host(seed=0, depth=DEPTH):
    return [*np.random.default_rng(seed).normal(size=(depth, WIDTH, WIDTH)).astype("f") / 11]


def on_cpu(seed=0, depth=DEPTH):
    return devplace.transfer(on_host(seed, depth), "cpu")


@pytest.fixture
def held(home):
    """Gives how many more layers are alive at home than at the start of the test."""

    def count():
        gc.collect()
        alive = jax.live_arrays(home.client)
        return sum(x.nbytes == LAYER and not x.is_deleted() for x in alive)

    jax.clear_caches()
    before = count()
    return lambda: count() - before


@pytest.fixture
def uploads(monkeypatch):
    """The sizes of the copies that are made."""
    sizes, upload = [], copies._upload
    monkeypatch.setattr(copies, "_upload", lambda x, *a: sizes.append(x.nbytes) or upload(x, *a))
    return sizes


def test_a_block_lists_the_plans_of_its_calls_once_and_the_latest_last():
    one, other = jax.jit(away), devplace.jit(lambda x: away(away(x)) + 1)
    x = jnp.asarray(X)
    with devplace.orchestrate() as outer:
        one(x)
        with devplace.orchestrate() as inner:
            other(x)
        one(x)
    one(x)
    assert [len(plan.segments) for plan in outer.plans] == [2, 1]
    assert inner.plans == outer.plans[:1] and "<lambda>" in repr(inner)


def test_a_paused_generator_sees_no_plans():
    def generator():
        with devplace.orchestrate() as run:
            yield run

    paused = generator()
    run = next(paused)
    devplace.jit(away)(X)
    assert next(paused, None) is None and run.plans == []


def test_what_cannot_be_traced_says_what_to_do_instead():
    f = devplace.orchestrate(lambda h: np.asarray(jnp.tanh(h)), max_bytes=BUDGET)
    for ask in (f.place, f.plan, functools.partial(devplace.profile, f)):
        with refused("cannot be traced.*run.plans"):
            ask(H)


def test_closed_over_weights_make_room_for_another_call_and_come_back(held, uploads):
    ws, other = on_host(depth=12), on_cpu(1, 12)
    f = devplace.jit(lambda h: listed(ws, h), max_bytes=BUDGET)
    g = devplace.jit(lambda h: listed(other, h), max_bytes=BUDGET)
    want = expected(ws)
    assert_same(f(H), want)
    ws[0] *= 2  # As under `jax.jit`, this changes nothing.
    assert_same(g(H), expected(other))
    assert held() == 15
    assert_same(f(H), want)
    assert uploads.count(LAYER) == 12 + 12 + 9
    f.clear_cache()
    assert held() == 3
