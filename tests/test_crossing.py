"""How a batch for the CPU's kernels crosses the link: in slices, and from pinned memory."""

import gc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support import assert_same, normal, total, unplaced

import devplace
from devplace._kernels import limits
from devplace._run import kernel_results, pinned
from devplace._split.tune import crossing

SHAPE = (301, 4, 4)
BYTES = 301 * 4 * 4 * 4


@pytest.fixture(autouse=True)
def as_if_large(monkeypatch):
    monkeypatch.setattr(limits, "FEWEST_FLOPS", 0)
    monkeypatch.setattr(crossing, "SLICE_BYTES", BYTES // 2)
    monkeypatch.setattr(kernel_results, "_WORTH_PINNING", 1000)


def inverse(on, x):
    return on("cpu")(lambda a: jnp.linalg.inv(a + 9 * jnp.eye(4)))(x)


def between(on, x):
    return jnp.tanh(inverse(on, jnp.tanh(x)))


def on_the_last_axis(on, x):
    return on("cpu")(jax.vmap(lambda a: jnp.linalg.qr(a)[1], 2, 1))(jnp.tanh(x.T)).sum(0)


def in_a_loop(on, x):
    return lax.fori_loop(0, 2, lambda _, c: between(on, c), x)


def with_a_sum_on_the_cpu(on, x):
    return on("cpu")(lambda a: (y := inverse(on, a)) / y.sum(0))(jnp.tanh(x))


def with_the_same_operand_in_each_trip(on, x):
    return lax.fori_loop(0, 2, lambda i, c: jnp.tanh(c + on("cpu")(lambda: x @ x * i)()), x)


PROGRAMS = {
    "from an argument to a result": (inverse, 4),
    "between two segments": (between, 4),
    "on the last axis": (on_the_last_axis, 4),
    "in a loop": (in_a_loop, 4),
    "with a sum on the CPU": (with_a_sum_on_the_cpu, 1),
    "with the same operand in each trip": (with_the_same_operand_in_each_trip, 1),
}


@pytest.mark.parametrize("name", PROGRAMS)
@pytest.mark.quick_every(2)
def test_slices_give_the_whole_answer_and_move_no_more(name, cpu):
    (program, slices), x = PROGRAMS[name], normal(*SHAPE)
    f = devplace.jit(lambda x: program(devplace.on, x))
    plan = f.plan(x)
    assert sum(bool(segment.kernels) for segment in plan.segments) == slices
    assert sum(t.nbytes for t in plan.transfers if t.nbytes > 100) == 2 * BYTES
    assert_same(f(x), jax.jit(lambda x: program(unplaced, x))(jax.device_put(x, cpu)), 1e-3)


def test_what_the_backward_pass_needs_stays_on_the_cpu_in_slices(cpu, monkeypatch):
    monkeypatch.setattr(crossing, "SLICE_BYTES", BYTES)

    def gradient(on):
        return jax.grad(total(lambda x: between(on, x)))

    f, x = devplace.jit(gradient(devplace.on)), normal(*SHAPE)
    on_cpu = [segment for segment in f.plan(x).segments if segment.device == cpu]
    assert len(on_cpu) == 8 and all(segment.kernels for segment in on_cpu)
    assert sum(t.nbytes for t in f.plan(x).transfers) == 4 * BYTES
    assert_same(f(x), jax.jit(gradient(unplaced))(jax.device_put(x, cpu)), 1e-3)


def test_a_batch_whose_slices_would_go_to_lapack_stays_whole(monkeypatch):
    monkeypatch.setattr(limits, "FEWEST_ROWS", 100)
    plan = devplace.jit(lambda x: between(devplace.on, x)).plan(normal(*SHAPE))
    assert sum(bool(segment.kernels) for segment in plan.segments) == 1


def test_results_are_written_into_pinned_buffers_that_no_living_result_shares(home, monkeypatch):
    monkeypatch.setattr(crossing, "SLICE_BYTES", 2**30)
    made, allocate = [], pinned.Lender._allocate

    def noted(lender):
        made.append(allocate(lender))
        return made[-1]

    monkeypatch.setattr(pinned.Lender, "_allocate", noted)

    @devplace.jit
    def f(x):
        y = inverse(devplace.on, x)
        return jnp.tanh(y), devplace.transfer(y, "cpu")

    xs = [normal(*SHAPE, seed=seed) for seed in range(3)]
    kept = [f(x) for x in xs]
    assert [y.unsafe_buffer_pointer() for _, y in kept] == [m.ctypes.data for m in made]
    for x, (_, y) in zip(xs, kept, strict=True):
        np.testing.assert_allclose(y, np.linalg.inv(x + 9 * np.eye(4)), atol=1e-5)
    del kept, y, _
    for _ in range(10):
        gc.collect(0)
        jax.block_until_ready(f(xs[0]))
    assert len(made) == 3


def test_a_full_pool_is_no_obstacle(home, cpu, monkeypatch):
    monkeypatch.setattr(pinned._pool(home), "room", 0)
    x = normal(*SHAPE)
    assert_same(devplace.jit(between, static_argnums=0)(devplace.on, x), between(unplaced, x), 1e-3)
