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
        assert layer < held <= planned and planned < 3.2 * layer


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


MODEL = """
LAYER, x = 256 * 256 * 4, np.ones((1, 256), "f")  # One row needs no workspace.
weights = lambda depth: [np.full((256, 256), 1e-3, "f") for _ in range(depth)]
held = lambda: gpu.memory_stats()["peak_bytes_in_use"]
def model(ws, h):
    for w in ws:
        h = jnp.tanh(h @ w)
    return h
def step(state, x):
    ws, momenta = state
    loss, grads = jax.value_and_grad(lambda ws: model(ws, x).sum())(ws)
    momenta = [0.9 * m + g for m, g in zip(momenta, grads)]
    return ([w - 0.1 * m for w, m in zip(ws, momenta)], momenta), loss
"""

WITHIN_A_BUDGET = {
    "layers of several sizes": """
sizes, budget = [256, 763, 215, 765], 54 * LAYER
layers = lambda: [np.full((sizes[i % 4], sizes[(i + 1) % 4]), 1e-3, "f") for i in range(24)]
f = devplace.jit(step, max_bytes=budget, donate_argnums=0)
state, x = f.place((layers(), layers()), x)
for _ in range(3):
    state, loss = jax.block_until_ready(f(state, x))
""",
    # The last call's results split the pool, and rows that are fetched once can take a whole part.
    "rows that stay for a loop": """
ws = [np.full((17, *shape), 1e-3, "f") for shape in [(535, 580), (580, 535)]]
layers = lambda ws, h: lax.scan(lambda h, ws: (model(ws, h), None), h, ws)[0]
budget, x = 28769613, jnp.ones((1, 535))
sample = lambda ws, h: lax.scan(lambda h, _: (layers(ws, h), h), h, length=4)
f = devplace.jit(sample, max_bytes=budget)
for _ in range(10):
    y = jax.block_until_ready(f(ws, x))
""",
    "placed twice": """
budget = 24 * LAYER
ws, x = devplace.jit(model, max_bytes=budget).place(weights(32), x)
f = devplace.jit(step, max_bytes=budget, donate_argnums=0)
jax.block_until_ready(f(*f.place((ws, weights(32)), x)))
""",
    "a solver": """
a, f = jax.device_put(np.ones((512, 16, 16), "f")), lambda a: jnp.linalg.qr(a)[0].sum()
budget = devplace.jit(f).plan(a).peak_bytes[gpu]
devplace.jit(f, max_bytes=budget)(a).block_until_ready()
""",
    "a transform": """
a, f = jax.device_put(np.ones((64, 2048), "f")), lambda a: jnp.fft.irfft(jnp.fft.rfft(a)).sum()
budget = devplace.jit(f).plan(a).peak_bytes[gpu]
devplace.jit(f, max_bytes=budget)(a).block_until_ready()
""",
}


@pytest.mark.parametrize("name", WITHIN_A_BUDGET)
def test_the_allocator_stays_within_a_budget(name):
    held, budget = python(HEAD + MODEL + WITHIN_A_BUDGET[name] + "print(held(), budget)").split()
    assert int(budget) / 4 < int(held) <= int(budget)


@pytest.fixture
def card(monkeypatch):
    """Sets the mock's memory, in MiB, and variables of XLA's client."""
    pytest.importorskip("mockcuda")
    monkeypatch.delenv("XLA_PYTHON_CLIENT_MEM_FRACTION")

    def having(mebibytes, **client):
        monkeypatch.setenv("MOCKCUDA_MEMORY_MB", str(mebibytes))
        for name, value in client.items():
            monkeypatch.setenv(f"XLA_PYTHON_CLIENT_{name.upper()}", value)

    return having


HELD_ELSEWHERE = """
import ctypes
cuda, context = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0), cuda.cuCtxSetCurrent(context)
assert not cuda.cuMemAlloc_v2(ctypes.byref(ctypes.c_uint64()), ctypes.c_size_t(24 * 2**20))
"""


@pytest.mark.parametrize(
    "client",
    [{}, {"preallocate": "false"}, {"allocator": "platform"}],
    ids=["one pool", "a growing pool", "no pool"],
)
def test_auto_fills_what_others_have_left_of_a_card(client, card):
    card(96, **client)
    code = """
f, ws = devplace.jit(model, max_bytes="auto"), [np.zeros((1024, 1024), "f") for _ in range(20)]
ws, x = f.place(ws, np.ones((1, 1024), "f"))
print(f(ws, x).block_until_ready().size, f.plan(ws, x).max_bytes // 2**20)
"""
    size, budget = map(int, python(HEAD + HELD_ELSEWHERE + MODEL + code).split())
    assert size == 1024 and 8 < budget < 72


def test_auto_refuses_if_it_cannot_tell_what_would_fit(card):
    card(40, allocator="platform")
    code = """
try:
    devplace.jit(model, max_bytes="auto").place(weights(200), x)
except devplace.PlacementError as refusal:
    print(refusal)
"""
    assert "keeps no count of its memory" in python(HEAD + MODEL + code)


def test_auto_counts_closed_over_weights_once_and_shapes_not_at_all(card):
    card(12)
    code = """
ws = jax.device_put(weights(26))
print(devplace.jit(lambda x: model(ws, x), max_bytes="auto")(x).size)
shapes = [jax.ShapeDtypeStruct(w.shape, w.dtype, sharding=w.sharding) for w in ws]
shapes = devplace.jit(model, max_bytes="auto").place(shapes, x)[0]
print(sum(s.sharding.device_set == {gpu} for s in shapes))
"""
    size, staying = map(int, python(HEAD + MODEL + code).split())
    assert size == 256 and staying < 48 - 26


def test_whatever_streams_is_in_pinned_memory():
    pytest.importorskip("mockcuda")
    code = """
import mockcuda
f = devplace.jit(model, max_bytes=8 * LAYER)
ws, x = f.place(weights(16), x)
print(*sorted({mockcuda.memory_kind(w) for w in ws}))
f = devplace.jit(lambda w, h: h @ w.T, max_bytes=8 * LAYER)  # It is multiplied in pieces.
print(mockcuda.memory_kind(f.place(np.ones((16 * 256, 256), "f"), x)[0]))
"""
    assert python(HEAD + MODEL + code).split() == ["device", "pinned", "pinned"]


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
