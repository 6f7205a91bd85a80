"""A kernel's results cross the link from pinned memory."""

import gc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import assert_same, normal, unplaced

import devplace
from devplace._kernels import limits
from devplace._run.compile import kernel_results
from devplace._run.move import pinned

SHAPE = (301, 4, 4)


@pytest.fixture(autouse=True)
def as_if_large(monkeypatch):
    monkeypatch.setattr(limits, "FEWEST_FLOPS", 0)
    monkeypatch.setattr(kernel_results, "_WORTH_PINNING", 1000)


def inverse(on, x):
    return on("cpu")(lambda a: jnp.linalg.inv(a + 9 * jnp.eye(4)))(x)


def between(on, x):
    return jnp.tanh(inverse(on, jnp.tanh(x)))


def test_results_are_written_into_pinned_buffers_that_no_living_result_shares(home, monkeypatch):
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
