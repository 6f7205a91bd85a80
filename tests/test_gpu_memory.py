"""The rules about a GPU's memory that need no GPU. `test_allocator.py` tries them on one."""

import functools
import threading
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support import assert_same, normal

import devplace
from devplace._compat import arrays
from devplace._core import cores, host_memory
from devplace._run.compile import compiling, executables
from devplace._run.move import free_memory, pinned
from devplace._split.cut import allocator

LAYER = 128 * 128 * 4


def model(ws, h):
    return functools.reduce(lambda h, w: jnp.tanh(h @ w), ws, h)


def weights(depth):
    return [*np.asarray(normal(depth, 128, 128)) / 11]


@pytest.mark.parametrize(
    "pool, in_use, outside, own, budget",
    [
        (750, 0, 250, 0, 675),  # An empty card, whose second region is left alone.
        (750, 700, 100, 0, 80),  # Another process holds most of what is outside the pool.
        (750, 600, 0, 600, 675),  # The call's own arguments fill the pool.
        (750, 100, 0, 5000, 675),  # Its arguments are shapes.
        (10, 0, 500, 0, 400),  # A pool that will grow, on a card that is half taken.
        (10, 0, None, 0, 792),  # A driver that cannot be asked.
    ],
)
def test_what_auto_takes_of_a_card_of_1000(pool, in_use, outside, own, budget):
    stats = {"bytes_limit": 1000, "pool_bytes": pool, "bytes_in_use": in_use}
    assert free_memory._from_a_pool(stats, outside, own) == pytest.approx(budget)


def test_auto_leaves_a_small_card_room_to_compile():
    stats = {"bytes_limit": 800 * 2**20, "pool_bytes": 600 * 2**20, "bytes_in_use": 0}
    assert free_memory._from_a_pool(stats, outside=0, own=0) == (600 - 192) * 2**20


def test_the_allowances_for_holes():
    kb = 1024
    same, mixed = allocator._Pool([400 * kb] * 9, []), allocator._Pool([400 * kb, 300 * kb] * 9, [])
    assert (same.gaps(800 * kb), mixed.gaps(700 * kb)) == (400 * kb, 700 * kb)
    assert same.held(300 * kb, stays=True) == same.held(400 * kb, stays=True) == 400 * kb
    assert same.held(1, stays=False) == 256 and mixed.at_risk(2**30) == 2**27
    assert allocator._Pool([400 * kb] * 2, []).gaps(0) == 0


@pytest.mark.parametrize("is_donated", [False, True])
def test_placing_again_keeps_to_the_budget_while_the_caller_holds_the_old_arrays(is_donated, home):
    def both(state, h):
        return state, model(state[1], model(state[1], model(state[1], model(state[0], h))))

    def at_home(*arrays):
        found = (x for x in jax.tree.leaves(arrays) if isinstance(x, jax.Array))
        alive = (x for x in found if not x.is_deleted() and x.devices() == {home})
        return sum({x.unsafe_buffer_pointer(): x.nbytes for x in alive}.values())

    budget, h = 12 * LAYER, normal(1, 128)
    old = jax.device_put(weights(11))
    f = devplace.jit(both, max_bytes=budget, donate_argnums=(0,) * is_donated)
    state, h = f.place((old, weights(11)), h)
    assert at_home(old, state) <= budget
    assert any(w.is_deleted() for w in old) == is_donated
    assert_same(f(state, h)[1], both((weights(11), weights(11)), h)[1], 1e-3)


def test_all_pools_together_pin_a_third_of_the_hosts_memory(monkeypatch):
    monkeypatch.setattr(pinned, "_pools", set())
    monkeypatch.setattr(host_memory, "total", lambda: 3 * 5 * LAYER)
    first, second, kept = pinned._Pool(), pinned._Pool(), []

    def fill(pool, most):
        for _ in range(most):
            if (memory := pool.attempt(np.copy, np.zeros(1), LAYER)) is not None:
                pool.count(memory, LAYER)
                kept.append(memory)

    fill(first, 3)
    kept.clear()  # A pool never shrinks, so this makes no room for the other.
    fill(second, 9)
    assert (first.held(), second.held()) == (0, 2 * LAYER)


def test_nothing_is_pinned_for_an_upload_that_xla_stages_anyway(home, monkeypatch):
    class Gpu:
        platform, device_kind, addressable_memories = "gpu", "H100", home.addressable_memories

    monkeypatch.setattr(arrays, "STAGES_EVERY_UPLOAD", True)
    assert pinned.is_used_by(Gpu) and pinned.copy(np.ones(4, "f"), jax.typeof(1.0), Gpu) is None


def test_closed_over_weights_that_stream_are_pinned(home, monkeypatch):
    pool, ws = pinned._Pool(), [w.copy() for w in weights(4)]
    monkeypatch.setattr(pinned, "_pool", lambda device: pool)
    stack = np.stack(ws)

    @devplace.jit
    def f(h):
        return lax.scan(lambda h, w: (jnp.tanh(h @ devplace.transfer(w, home)), None), h, stack)[0]

    assert_same(f(normal(2, 128)), model(ws, normal(2, 128)), 1e-3)
    assert pool.held() == 4 * LAYER * pinned.speeds_up(home)


def test_an_upload_is_priced_by_the_memory_that_it_reads(home, cpu):
    def seconds(w, part=lambda w: w[:256]):
        f = devplace.jit(lambda w, h: h.sum() * devplace.transfer(part(w), home), device=home)
        figures = dict.fromkeys(["home_flops", "cpu_flops", "home_memory"], 1e30)
        with devplace.speeds(link=2**19, cpu_memory=2**18, latency=0, **figures):
            return round(f.plan(w, normal(1)).seconds, 3)

    w = np.ones((512, 512), "f")
    downloaded = devplace.transfer(jnp.asarray(w), "cpu")
    assert (seconds(downloaded), seconds(jax.device_put(w, cpu)), seconds(w)) == (1, 3, 3)
    assert seconds(downloaded, lambda w: w[:, :256]) == 3


def test_a_gpu_compiles_one_program_at_a_time(monkeypatch):
    monkeypatch.setattr(compiling, "queues_copies", lambda site: not site.is_cpu)
    monkeypatch.setattr(cores, "threads", lambda: 4)
    compile_, busy, alone = executables.OnDevice.compile, threading.Lock(), []

    def noted(self):
        if not self.segment.site.is_cpu:
            alone.append(busy.acquire(blocking=False))
            time.sleep(0.05)  # Long enough for the next to be lowered.
            busy.release() if alone[-1] else None
        compile_(self)

    monkeypatch.setattr(executables.OnDevice, "compile", noted)
    away = devplace.on("cpu")(jnp.negative)
    devplace.jit(lambda x: jnp.cbrt(away(jnp.sinh(away(jnp.cosh(x))))))(normal(7, 3))
    assert alone == [True] * 3
