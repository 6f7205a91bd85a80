"""The tiling pass by itself: a graph in, a graph out, and the same values from both."""

import os
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import wide
from jax import lax
from support import assert_same, normal

from devplace._core import sites
from devplace._core.errors import Source
from devplace._core.program import Program
from devplace._run.compile import emit
from devplace._split.flatten import flatten
from devplace._split.policy import Policy
from devplace._split.tile import positions, tiling
from devplace._split.tile.cuts import Cut
from devplace._split.tile.loops import Tiles
from devplace._split.tile.tiling import tiled
from devplace._split.walks import each_node, walk


class OpeningAll(Policy):
    def opens(self, eqn, contents):
        return eqn.primitive.name in "scan while cond jit remat2 custom_linear_solve".split()


def graph_of(f, *args):
    jaxpr, home = jax.make_jaxpr(f)(*args), sites.default()
    graph = flatten(Program(jaxpr, "f"), jaxpr, OpeningAll(sites.Location(home)), Source.here())
    return each_node(graph, lambda node: node.replace(site=home))


def same_in_tiles(room, f, *args, tol=1e-3):
    """Check the tiled program's values. Returns its graph."""
    graph = tiled(graph_of(f, *args), sites.default(), room)
    tables = {v: v.table for v in graph.free if v.table is not None}
    got = jax.jit(lambda *leaves: emit._graph(graph, leaves, tables, False))(*jax.tree.leaves(args))
    assert_same(got, jax.tree.leaves(jax.jit(f)(*args)), tol)
    return graph


def loops(room, f, *args, tol=1e-3):
    """Also check that no value exceeds the room. Returns the loops over tiles."""
    graph = same_in_tiles(room, f, *args, tol=tol)
    given = max(v.nbytes for v in (*graph.params, *graph.results))
    assert max(v.nbytes for node in walk(graph.nodes) for v in node.outputs) <= max(room, given)
    return [node for node in walk(graph.nodes) if isinstance(node, Tiles)]


def products(loop):
    return sum("dot_general" in node.contents.primitives for node in loop.body.nodes)


def test_a_graph_that_fits_is_left_alone():
    graph = graph_of(wide.gradient(wide.chain(["product"])), *wide.arguments())
    assert tiled(graph, sites.default(), 10**8) is graph


def test_forward_and_backward_work_share_a_trip():
    (loop,) = loops(300_000, wide.gradient(wide.chain(["product"])), *wide.arguments())
    assert products(loop) == 3 + 6 and loop.tiling.length == wide.ROWS


def test_the_logits_are_computed_once():
    def loss(h, table, labels):
        logits = (h @ table.T).reshape(-1, len(table))
        return -jnp.take_along_axis(jax.nn.log_softmax(logits), labels.reshape(-1, 1), 1).mean()

    args = normal(2, 101, 4), normal(301, 4, seed=1), jnp.arange(202).reshape(2, -1)
    (loop,) = loops(60_000, jax.grad(loss, (0, 1)), *args)
    assert products(loop) == 3


def test_a_sum_that_every_row_needs_takes_a_second_loop():
    def f(x, a):
        h = jnp.tanh(x @ a)
        return jax.nn.softmax(h - h.mean(0)) @ a.T

    assert [*map(products, loops(50_000, f, normal(1009, 2), normal(2, 96)))] == [1, 2]


def test_a_row_that_is_too_large_is_cut_again():
    f = lambda x: jnp.sin(x[:, None, None] * x[:, None] + x).sum((1, 2))  # noqa: E731
    outer, inner, *_ = loops(10_000, f, normal(64))
    assert outer.tiling.rows <= 2 and inner in outer.body.nodes


@pytest.mark.quick_every(10)
@pytest.mark.parametrize("step", wide.STEPS)
def test_each_step_and_its_gradient(step):
    assert loops(250_000, wide.gradient(wide.chain([step])), *wide.arguments())


@pytest.fixture
def with_convolutions():
    try:
        lax.conv(jnp.ones((1, 2, 9)), jnp.ones((2, 2, 3)), [1], "SAME")
    except (SystemError, jax.errors.JaxRuntimeError):
        pytest.skip("plain JAX cannot convolve on this device, which has no cuDNN")


def window(draw):
    """A step along the last axis of a signal, which has 8 features before and after."""
    taps, stride, dilation, spread = (draw.choice([1, 1, 2, 3]) for _ in range(4))
    padding, groups = [(draw.randint(-1, 4), draw.randint(-1, 4))], draw.choice([1, 1, 2, 8])
    stride, step = 1 if spread > 1 else stride, draw.choice([1, -1, 2])

    def convolved(w, x):
        w = w[:, : 8 // groups, :taps]
        return lax.conv_general_dilated(x, w, [stride], padding, [spread], [dilation], None, groups)

    def largest(w, x):
        x = lax.stop_gradient(x)
        return lax.reduce_window(x, -jnp.inf, lax.max, (1, 1, 3), (1, 1, stride), "SAME")

    others = [
        lambda w, x: x + lax.conv(jnp.sin(x), w, [1], "SAME"),
        lambda w, x: lax.reduce_window(x, 0.0, lax.add, (1, 1, taps), (1, 1, 1), "SAME"),
        lambda w, x: jnp.roll(x, 2, 2)[..., ::step],
    ]
    return draw.choice([convolved] * 4 + [largest, *others])


@pytest.mark.quick_every(6)
@pytest.mark.parametrize("seed", range(int(os.environ.get("DEVPLACE_SEEDS", "12"))))
def test_windows_along_one_long_signal(seed, with_convolutions):
    draw = random.Random(seed)
    steps = [window(draw) for _ in range(draw.randint(1, 4))]

    def loss(w, x):
        x = jnp.sin(lax.conv(x, w[:, :1], [1], "SAME"))
        for step in steps:
            x = jnp.sin(step(w, x))
        return (x**2).mean()

    args = normal(8, 8, 3) / 5, normal(1, 1, 5003, seed=1)
    graph = same_in_tiles(18_000, jax.value_and_grad(loss, (0, 1)), *args)
    assert any(isinstance(node, Tiles) and node.tiling.length > 8 for node in walk(graph.nodes))


def convolutions(loop):
    return sum("conv_general_dilated" in node.contents.primitives for node in loop.body.nodes)


def test_skip_connections_compute_each_layer_once(with_convolutions):
    def f(w, x):
        x = lax.conv(x, w[:, :1], [1], "SAME")
        for _ in range(5):
            x = x + lax.conv(jnp.sin(x), w, [1], "SAME")
        return x.sum(1)

    (loop,) = loops(100_000, f, normal(16, 16, 3) / 9, normal(1, 1, 5003, seed=1))
    assert convolutions(loop) == 6 and loop.tiling.axis == 2


def test_a_narrow_kernels_gradient_is_summed_in_float32(with_convolutions):
    def loss(w, x):
        return (lax.conv(x, w, [1], "VALID") ** 2).astype("float32").sum()

    w, x = jnp.ones((16, 1, 3), "bfloat16"), jnp.ones((1, 1, 4001), "bfloat16")
    (loop,) = loops(4_000, jax.grad(loss), w, x, tol=2**-8)
    assert loop.length > 64 and loop.outputs[0].aval.dtype == np.float32


def test_a_loop_makes_its_own_large_operand():
    def f(x, v):
        pairs = jnp.exp(-((x[:, None] - x) ** 2))
        return lax.while_loop(lambda v: v.max() < 1e4, lambda v: pairs @ v, v)

    (loop,) = loops(20_000, f, normal(211), jnp.ones(211))
    assert {"exp", "dot_general"} <= loop.contents.primitives


@pytest.mark.quick_every(2)
@pytest.mark.parametrize("reverse", [False, True])
def test_a_loops_large_residuals_and_sums_are_made_from_small_ones(reverse):
    def loss(x, scales):
        pairs = jnp.sin(x[:, None] * x)

        def trip(state, scale):
            v, key = state[0], jax.random.split(state[1])[0]
            is_kept = jax.random.bernoulli(key, 0.9, pairs.shape)
            return (jnp.tanh(pairs * v * scale * is_kept).mean(1) + x, key), v.sum()

        return lax.scan(trip, (x, jax.random.key(0)), scales, reverse=reverse)[1].sum()

    assert loops(60_000, jax.value_and_grad(loss, (0, 1)), normal(211), normal(4, seed=1))


@pytest.mark.quick_every(3)
@pytest.mark.parametrize("dtype", ["uint8", "uint32", "uint64"])
def test_random_bits_are_the_same(dtype):
    def f(keys):
        bits = jax.vmap(lambda key: jax.random.bits(key, (5, 3001, 7), dtype))(keys)
        return lax.reduce(bits, np.zeros((), dtype), lax.bitwise_xor, (0, 1, 3))

    with jax.enable_x64(dtype == "uint64"):
        loop, *_ = loops(100_000, f, jax.random.split(jax.random.key(0)))
        assert "threefry2x32" in loop.contents.primitives


def test_positions_beyond_32_bits():
    whole, rows, columns = (3_000_001, 2_000_003), [0, 2147, 2148, 3_000_000], [0, 2_000_002]
    numbers = {0: jnp.array(rows, "uint32"), 1: jnp.array(columns, "uint32")}
    high, low = map(np.uint64, positions._flat_positions(numbers, whole, (4, 2)))
    assert (high * 2**32 + low).tolist() == [[i * whole[1] + j for j in columns] for i in rows]


@pytest.mark.parametrize("join", ["sum", "prod", "max", "min", "any", "all"])
@pytest.mark.parametrize("dtype", ["float32", "int8", "bool"])
@pytest.mark.quick_every(10)
def test_every_reduction_is_joined(join, dtype):
    def f(x):
        pairs = 1 + x[:, None] * x / 9999 if dtype == "float32" else (x[:, None] * x > -9) * -1
        return getattr(jnp, join)(pairs.astype(dtype))

    assert loops(20_000, f, normal(211))


def test_sums_lose_no_digits_over_many_trips():
    def f(x):
        return (x[:, None] + jnp.zeros(256, x.dtype)).sum()

    # XLA's own sum is off by 2.4e-6 here.
    assert loops(4_000, f, jnp.full(4001, 0.1), tol=5e-6)[0].length > 1000
    assert loops(4_000, f, jnp.ones(4001).at[7].set(jnp.inf))


def test_a_narrow_product_is_summed_in_float32():
    x, a = jnp.ones((4001, 2), "bfloat16"), jnp.ones((2, 64), "bfloat16")
    assert loops(4_000, lambda x, a: (x @ a).T @ x, x, a, tol=2**-8)[0].length > 256


def test_a_lookup_out_of_bounds_is_filled_once():
    def f(x, i):
        table = jnp.sin(x[:, None] * x)
        return table.at[i, i[::-1]].get(mode="fill", fill_value=7), table.at[i, i].get(mode="clip")

    assert loops(20_000, f, normal(211), jnp.array([0, 5, 210, 211, -1, 999]))


def test_a_cut_follows_its_rows_through_a_reshape():
    assert Cut(1, 5).reshaped((2, 5, 3), (10, 3)) == Cut(0, 5)
    assert Cut(0, 5).reshaped((5, 4, 3), (20, 3)) == Cut(0, 5, inner=4)
    assert Cut(0, 10).reshaped((10, 3), (2, 5, 3)) is None


@pytest.mark.parametrize("scales", [[1.0] * 6, [1.0, 1.0, 2.0, 1.0, 2.0, -1.0]])
def test_layers_share_a_loop_only_if_it_is_the_same(scales, monkeypatch):
    def f(ws, x):
        for (a, b), scale in zip(ws, scales, strict=True):
            x = jnp.sort(jnp.tanh(scale * (x @ a)) @ b, axis=0)
        return x

    written, write = [], tiling.loop_for
    monkeypatch.setattr(tiling, "loop_for", lambda *args: written.append(1) or write(*args))
    ws = [(normal(4, 256) / (i + 2), normal(256, 4) / 16) for i in range(6)]
    assert len(loops(100_000, f, ws, normal(512, 4))) == 6
    assert len(written) <= len(set(scales)) + 1  # The last layer has more room.
