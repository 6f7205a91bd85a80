"""What only a GPU's own runtime shows: its allocator, its errors and the copies over its link.

Each test has a process of its own, since an allocator's peak cannot be reset. Those that need a
slow device or a count of its copies run only on the mock CUDA driver.
"""

import jax
import pytest
from support import python

from devplace._report.display import is_stand_in

pytestmark = pytest.mark.skipif(
    is_stand_in() or jax.default_backend() != "gpu", reason="needs a GPU's allocator"
)

HEAD = """
import jax, jax.numpy as jnp, numpy as np, devplace
from jax import lax
gpu, away = jax.devices()[0], devplace.on("cpu")
"""


@pytest.fixture(autouse=True)
def small_fixed_pool(monkeypatch):
    """A growing pool rounds buffers up."""
    total = jax.devices()[0].memory_stats()["bytes_limit"] / 0.75
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "true")
    monkeypatch.setenv("XLA_PYTHON_CLIENT_MEM_FRACTION", str(2**28 / total))


def test_the_allocator_holds_no_more_than_the_plan_says(monkeypatch):
    monkeypatch.setenv("MOCKCUDA_DELAY_US", "3000")
    code = """
for width in (64, 256, 1024):  # Without lanes, and at last with them.
    g = devplace.jit(lambda ws, h: lax.scan(
        lambda h, w: (jnp.sin(h + devplace.transfer(w, gpu)[jnp.argmax(h)]), None), h, ws)[0])
    args = np.zeros((40, width, width), "f"), jnp.ones(width)
    g(*args).block_until_ready()
    print(gpu.memory_stats()["peak_bytes_in_use"], g.plan(*args).peak_bytes[gpu], 4 * width**2)
"""
    for line in python(HEAD + code).splitlines():
        held, planned, layer = map(int, line.split())
        assert layer < held <= 1.1 * planned and planned < 3.2 * layer


@pytest.mark.slow
def test_running_out_of_memory_names_the_gpu_and_the_line():
    code = """
def f(x):
    y = away(jnp.sin)(x)
    return jnp.outer(y, y)
try:
    devplace.jit(f)(jnp.ones(2**14))
except devplace.PlacementError as failure:
    print(failure)
"""
    assert "gpu:0 ran out of memory while running the segment" in python(HEAD + code)


@pytest.mark.slow
def test_running_out_of_memory_with_no_annotation_suggests_a_budget():
    code = """
try:
    devplace.jit(lambda x: jnp.outer(x, x))(jnp.ones(2**14))
except devplace.PlacementError as failure:
    print(failure)
"""
    assert 'max_bytes="auto"' in python(HEAD + code)


def test_a_parked_value_crosses_once_each_way_from_pinned_memory():
    pytest.importorskip("mockcuda")
    code = """
import mockcuda
layer = devplace.on("home", residuals="cpu")(lambda h: jnp.sin(h))
f = devplace.jit(jax.grad(lambda x: lax.scan(lambda h, _: (layer(h), None), x, length=6)[0].sum()))
x = jnp.ones(2**16)
f(x).block_until_ready()
with mockcuda.counting() as seen:
    f(x).block_until_ready()
print(*(seen[way + "_bytes"] // x.nbytes for way in ("d2h_pinned", "h2d_pinned", "h2d_pageable")))
"""
    assert python(HEAD + code).split() == ["6", "6", "0"]
