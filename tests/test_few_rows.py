"""A product with few rows in a CPU region runs on a kernel that reads the weights as stored.

The numbers are small and whole, or halves and quarters, so every order of summing gives the same.
"""

import math
import re
import struct

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax import lax
from support import RUNNERS, assert_same, in_child

import devplace
from devplace._core import cores
from devplace._kernels import handler, linking
from devplace._kernels.dot import tuning

on_cpu = devplace.on("cpu")
BF16, K, N = jnp.bfloat16, 256, 192
BOOK = np.arange(16, dtype="f")[::-1] ** 2 / 4 - 9


def for_small_products(patch):
    for name in ("FEWEST_WEIGHTS", "WEIGHTS_FOR_A_TASK", "WEIGHTS_FOR_A_THREAD", "CACHED_BYTES"):
        patch.setattr(tuning, name, 2**10)


@pytest.fixture(autouse=True)
def small_products_too(monkeypatch):
    for_small_products(monkeypatch)


def whole(*shape, dtype="float32", low=-7, high=8):
    return np.random.default_rng(shape).integers(low, high, shape).astype(dtype)


def octets(*shape):
    return whole(*shape, dtype="uint8", low=0, high=256)


def scales(*shape):
    return (2.0 ** whole(*shape, low=-2, high=2)).astype(BF16)


def kernels(xla):
    return [m for _, text in xla.modules for m in re.findall(r"call @devplace_dot_(\w+)_", text)]


def largest_made(xla):
    """The entries of the largest array that an operation other than a loop makes."""
    lines = (line for _, text in xla.modules for line in text.splitlines())
    made = (line for line in lines if " = " in line and not re.search("while|func|module", line))
    shapes = (re.findall(r"tensor<((?:\d+x)*)", line)[-1:] for line in made)
    return max(math.prod(map(int, s.split("x")[:-1])) for shape in shapes for s in shape)


def agrees(xla, f, *args, tol=0):
    want = jax.jit(f)(*args)
    args = devplace.transfer(args, "cpu")
    xla.modules.clear()
    got = devplace.jit(on_cpu(f))(*args)
    assert jax.typeof(got) == jax.typeof(want)
    np.testing.assert_allclose(np.asarray(got, "f"), np.asarray(want, "f"), rtol=tol)


def nibbles(w, axis):
    both = jnp.stack([w & 15, w >> 4], axis + 1)
    return both.reshape(*w.shape[:axis], -1, *w.shape[axis + 1 :])


def eights(w):
    return (w[:, None] >> 4 * jnp.arange(8, dtype=w.dtype)[:, None]).reshape(K, N) & 15


def in_groups(w, s):
    return (w.astype(BF16).reshape(-1, 32, N) * s[:, None]).reshape(K, N)


def blocks(w, s):
    """Each row is in blocks of 32, whose first half is in the low halves of 16 bytes."""
    q = jnp.concatenate([w % 16, w // 16], -1).astype("int8") - 8
    return (q.astype(BF16) * s[..., None]).reshape(N, K).T


WEIGHTS = {  # How the matrix is made, from what is stored.
    "float32": (lambda w: w, whole(K, N)),
    "bfloat16, transposed": (lambda w: w.T, whole(N, K, dtype=BF16)),
    "float16": (lambda w: w, whole(K, N, dtype="float16")),
    "float8": (lambda w: w.astype(BF16), whole(K, N, dtype=jnp.float8_e4m3fn)),
    "rounded": (lambda w: w.astype(BF16), whole(K, N, low=250, high=300)),
    "int8 by column": (lambda w, s: w.astype(BF16) * s, whole(K, N, dtype="int8"), scales(N)),
    "int8 by row": (lambda w, s: (w * s).T, whole(N, K, dtype="int8"), scales(N, 1)),
    "int4": (in_groups, whole(K, N, dtype=jnp.int4), scales(K // 32, N)),
    "uint4, transposed": (lambda w: w.T.astype(BF16), whole(N, K, dtype=jnp.uint4, low=0)),
    "nibbles": (
        lambda w, s: in_groups(nibbles(w, 0).astype("int8") - 8, s),
        octets(K // 2, N),
        scales(K // 32, N),
    ),
    "an offset that wraps": (lambda w: (nibbles(w, 0) - 8).astype("f"), octets(K // 2, N)),
    "zeros by column": (lambda w, z: (w & 7).astype("f") + z, octets(K, N), whole(N)),
    "nibbles along a row": (lambda w: nibbles(w, 1).astype(BF16), octets(K, N // 2)),
    "blocks": (blocks, octets(N, K // 32, 16), scales(N, K // 32)),
    "words with zeros": (
        lambda w, z, s: (eights(w) - jnp.repeat(z, 64, 0)) * jnp.repeat(s, 64, 0),
        octets(K // 8, 4 * N).view("int32"),
        whole(K // 64, N, dtype="int32"),
        scales(K // 64, N),
    ),
    "unsigned words": (lambda w: eights(w).astype("f"), octets(K // 8, 4 * N).view("uint32")),
    "bits": (
        lambda w: lax.bitcast_convert_type(w, "int8").reshape(K, N).astype(BF16),
        octets(K, N).view("uint32"),
    ),
    "a code book": (lambda w: jnp.asarray(BOOK)[nibbles(w, 0)], octets(K // 2, N)),
    "a long code book": (lambda w, book: book[w], octets(K, N), whole(200, dtype=BF16)),
    "wrapping": (lambda w: ((w * 3 ^ 77) << 1).astype("int8").astype("f"), octets(K, N)),
    "a mask": (lambda w, m: jnp.where(m, w, 0), whole(K, N), whole(N, K).T > 0),
    "a triangle": (jnp.tril, whole(K, N)),
    "scales by index": (
        lambda w, s, g: w * s[g],
        whole(K, N, dtype="int8"),
        scales(8, N),
        whole(K, dtype="int32", low=0),
    ),
    "transposed scales": (lambda w, s: w * s.T, whole(K, N), scales(N, K)),
    "a row of a stack": (lambda w, i: w[i], whole(3, K, N), np.int32(-2)),
    "past a stack's end": (lambda w, i: w[i], whole(3, K, N), np.int32(7)),
    "a part": (lambda w: jnp.split(w, 3, 1)[1][5:], whole(K + 5, 3 * N, dtype=BF16)),
    "joined": (lambda *ws: jnp.concatenate(ws, 1), whole(K, N // 2), 2 * whole(K, N // 2)),
}


@pytest.mark.quick_every(9)
@pytest.mark.parametrize("name", WEIGHTS)
@pytest.mark.parametrize("rows", [1, 7])
def test_no_matrix_is_made(name, rows, xla):
    make, *stored = WEIGHTS[name]
    agrees(xla, lambda x, *stored: x @ make(*stored), whole(rows, K), *stored)
    assert kernels(xla) and largest_made(xla) < K * N // 2


@pytest.mark.parametrize(
    "make",
    [
        lambda w: w.cumsum(0),
        lambda w: w[::-1],
        lambda w: w.astype(jnp.float8_e5m2).astype("f"),
        jnp.sort,
    ],
)
@pytest.mark.slow
def test_xla_makes_what_the_kernel_cannot(make, xla):
    agrees(xla, lambda x, w: x @ (2 * make(w)), whole(K), whole(K, N, low=-99, high=99) / 4)
    assert len(kernels(xla)) == 1


@pytest.mark.parametrize("dtype", [jnp.float8_e4m3fn, jnp.float8_e5m2, jnp.float16, BF16])
@pytest.mark.quick_every(4)
def test_every_pattern_of_bits_is_read_as_numpy_reads_it(dtype, xla):
    size = np.dtype(dtype).itemsize
    w = np.resize(np.arange(256**size).astype(f"u{size}"), (1, 2**16)).view(dtype)
    got = devplace.jit(on_cpu(lambda x, w: x @ w.astype("f")))(np.ones(1, "f"), w)
    want = w[0].astype("f")
    np.testing.assert_array_equal(got, np.where(abs(want) < np.finfo("f").tiny, 0, want))
    assert len(kernels(xla)) == 1


@st.composite
def products(draw):
    """An einsum with axes in any order, of sizes that leave tiles and lanes part full."""
    sizes = {
        "b": draw(st.sampled_from([1, 3])),
        "m": draw(st.integers(1, 8)),
        "r": draw(st.integers(1, 2)),
        "k": draw(st.sampled_from([17, 64, 101])),
        "l": draw(st.sampled_from([1, 16, 21])),
        "n": draw(st.sampled_from([32, 37])),
        "o": draw(st.sampled_from([16, 19])),
    }
    x, w, y = ("".join(draw(st.permutations(axes))) for axes in ("bmrkl", "klno", "bmrno"))
    w = "b" + w
    dtype = draw(st.sampled_from(["float32", "float16", "int8", BF16]))
    operands = [(x, whole(*map(sizes.get, x))), (w, whole(*map(sizes.get, w), dtype=dtype))]
    (a, first), (b, second) = draw(st.permutations(operands))
    return f"{a},{b}->{y}", first, second


@given(products())
def test_any_product_agrees_with_numpy(product):
    spelling, *operands = product
    f = devplace.jit(on_cpu(lambda a, b: jnp.einsum(spelling, a, b)))
    assert "@devplace_dot" in f.lower(*operands).as_text()
    want = np.einsum(spelling, *(x.astype("f") for x in operands), optimize=True)
    np.testing.assert_array_equal(f(*operands), want)


def _halves(w, n):
    return jnp.concatenate(jnp.split(w, 2, n % 2)[::-1], n // 2 % 2)


STEPS = [  # Each takes a matrix and a number, and gives a matrix of as many entries.
    lambda w, n: w.T,
    lambda w, n: w.reshape(-1, [16, 48, 128, 192][n % 4]),
    lambda w, n: w.reshape(2 + n % 2 * 2, 8, -1).swapaxes(n % 3, 1).reshape(w.shape),
    _halves,
    lambda w, n: jnp.stack([w[::2], -w[1::2]], n % 3).reshape(w.shape),
    lambda w, n: jnp.tile(w[n % 2 :: 2], (2, 1)),
    lambda w, n: jnp.repeat(w[:, : w.shape[1] // 2], 2, 1),
    lambda w, n: w[np.arange(len(w)) * n % len(w)],
    lambda w, n: jnp.take(w, np.arange(w.shape[1]) + n, 1, fill_value=3),
    lambda w, n: w * whole(len(w), 1, dtype=w.dtype, low=-1, high=3),
    lambda w, n: w + whole(w.shape[1], dtype=w.dtype),
    lambda w, n: (w.astype("int8") >> n % 3).astype(w.dtype),
    lambda w, n: (w.astype("int32") & 15).astype(w.dtype) - n,
    lambda w, n: jnp.triu(w, n),
    lambda w, n: w.astype("float32"),
]


@pytest.mark.slow
@given(
    st.sampled_from(["int8", "int32", "float32"]),
    st.lists(st.tuples(st.sampled_from(STEPS), st.integers(0, 11)), min_size=2, max_size=5),
    st.sampled_from([1, 1, 5]),
)
def test_any_steps_before_a_product_give_what_xla_does(dtype, steps, rows):
    def make(w):
        for step, n in steps:
            w = step(w, n)
        return w.astype("float32")

    w = whole(128, 192, dtype=dtype)
    matrix = np.asarray(jax.jit(make)(w))
    x = whole(rows, len(matrix))
    np.testing.assert_array_equal(devplace.jit(on_cpu(lambda x, w: x @ make(w)))(x, w), x @ matrix)


@pytest.mark.parametrize("i", [1, -(2**32), 2**32])
@pytest.mark.slow
def test_an_index_of_64_bits(i, xla):
    with jax.enable_x64():
        agrees(xla, lambda x, w, i: x @ w[i], whole(K), whole(3, K, N), np.int64(i))
    assert kernels(xla) and largest_made(xla) < K * N // 2


def test_sums_are_in_float32_and_rounded_once(xla):
    x, w = np.ones(1024, BF16), np.ones((1024, 64), BF16)
    agrees(xla, jnp.matmul, x, w)
    assert kernels(xla) == ["bfloat16"]


EXPERTS = {
    "index": lambda x, w, i: x[0] @ w[i],
    "take": lambda x, w, i: jnp.einsum("tk,tkn->tn", x, jnp.take(w, i + 2, 0)),
    "vmap": lambda x, w, i: jax.vmap(lambda x, i: x @ w[i])(x, i),
    "ragged_dot": lambda x, w, i: lax.ragged_dot(x, w, jnp.bincount(i[1:], length=len(w))),
    "scaled": lambda x, w, i: lax.ragged_dot(x, w * 0.5, jnp.bincount(i, length=len(w))),
}


@pytest.mark.parametrize("how", EXPERTS)
@pytest.mark.quick_every(3)
def test_chosen_experts_are_read_where_they_are(how, xla):
    agrees(xla, EXPERTS[how], whole(4, K), whole(5, K, N), np.int32([3, 0, 3, 1]))
    assert len(kernels(xla)) == 1 and largest_made(xla) < K * N // 2


@pytest.mark.parametrize("reverse", [False, True])
def test_a_scan_copies_no_row_of_its_stack(reverse, xla):
    def layer(h, w):
        return jnp.sign(h @ (w[0] * w[1])), h

    def model(x, ws):
        return jnp.vstack(lax.scan(layer, x, ws, reverse=reverse))

    agrees(xla, model, whole(K), (whole(3, K, K, dtype="int8"), scales(3, K)))
    assert kernels(xla) == ["int8"] and largest_made(xla) < K * K // 2


def test_weights_that_are_closed_over_stay_packed(xla):
    w, s = devplace.transfer((whole(N, 4 * K, dtype="int8"), scales(N, 1)), "cpu")
    agrees(xla, lambda x: x @ (w.astype(BF16) * s).T, whole(4 * K))
    assert kernels(xla) == ["int8"] and largest_made(xla) < K * N


@pytest.mark.parametrize("run", RUNNERS)
def test_under_any_jit_and_in_a_gradient(run, xla):
    x, w = whole(2, K), whole(K, N)
    got = RUNNERS[run](jax.grad(on_cpu(lambda x, w: ((x @ w) ** 2).sum() / 2)))(x, w)
    assert_same(np.asarray(got), x @ w @ w.T)
    assert len(kernels(xla)) == 2


@pytest.mark.parametrize(
    "f, x, w",
    [
        (on_cpu(jnp.matmul), whole(tuning.MOST_ROWS + 1, K), whole(K, N)),
        (on_cpu(jnp.matmul), whole(K, dtype="int8"), whole(K, N, dtype="int8")),
        (on_cpu(jnp.matmul), whole(K, dtype="complex64"), whole(K, N)),
        (on_cpu(lambda x, w: jnp.dot(x, w, precision="F32_F32_F32")), whole(K), whole(K, N)),
        (jnp.matmul, whole(K), whole(K, N)),
    ],
    ids=["many rows", "integers", "complex", "an algorithm", "at home"],
)
def test_other_products_are_left_to_xla(f, x, w, xla):
    np.testing.assert_array_equal(devplace.jit(f)(x, w), x @ w)
    assert xla.modules and not kernels(xla)


def test_any_number_of_threads_gives_the_same_bits(monkeypatch, xla):
    x, w = (np.random.default_rng(0).normal(size=s).astype("f") for s in [(1, K), (K, N)])
    results = []
    for count in (1, 5):
        monkeypatch.setattr(cores, "threads", lambda count=count: count)
        jax.clear_caches()
        results.append(devplace.jit(on_cpu(lambda x, w: x @ w))(x, w))
        assert f"threads = {count} " in xla.modules[-1][1]
    np.testing.assert_array_equal(*results)


def multiply_at_the_end_of_memory():
    import ctypes
    import mmap

    for_small_products(pytest.MonkeyPatch())
    memory = mmap.mmap(-1, 2**20)
    everything, end = np.frombuffer(memory, "int8"), 2**20 - mmap.PAGESIZE
    fence = ctypes.c_void_p(everything.ctypes.data + end)
    assert ctypes.CDLL(None).mprotect(fence, mmap.PAGESIZE, 0) == 0
    w = everything[end - 448 * 19 : end].reshape(448, 19)
    w[:] = whole(448, 19)
    there = jax.device_put(w, jax.devices("cpu")[0])
    assert there.unsafe_buffer_pointer() == w.ctypes.data
    for spelling, x in [("k,kn->n", whole(448)), ("k,nk->n", whole(19))]:
        f = devplace.jit(on_cpu(lambda x, w, spelling=spelling: jnp.einsum(spelling, x, w)))
        assert "@devplace_dot" in f.lower(x, there).as_text()
        np.testing.assert_array_equal(f(x, there), np.einsum(spelling, x, w))


@pytest.mark.slow
def test_nothing_past_the_weights_is_read():
    in_child(multiply_at_the_end_of_memory)


@pytest.mark.slow
def test_the_kernel_compiles_for_other_processors(monkeypatch):
    texts, original = [], handler.module
    monkeypatch.setattr(handler, "module", lambda *a: texts.append(original(*a)) or texts[-1])
    for name in ["float8", "blocks", "a code book"]:
        make, *stored = WEIGHTS[name]
        devplace.jit(on_cpu(lambda x, *s, make=make: x @ make(*s)))(whole(3, K), *stored)
    objects = [linking.machine_code(text, "aarch64-linux-gnu") for text in texts]
    assert [struct.unpack_from("<H", x, 18) for x in objects] == [(183,)] * 3  # ELF's AArch64.
