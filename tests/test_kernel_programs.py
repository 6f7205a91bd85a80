"""Whole programs in kernels: loops, branches, indexing and elementary functions."""

import random
import re

import jax
import jax.numpy as jnp
import jax.scipy.linalg as jsl
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax
from support import assert_same, by_lapack, everywhere, normal, python, unplaced

import devplace
from devplace._kernels import limits, linking, one_block

on_cpu = devplace.on("cpu")
COUNT = 67
"""A prime, so that the last block is not full."""


@pytest.fixture
def light_batches_too(monkeypatch):
    monkeypatch.setattr(limits, "FEWEST_FLOPS", 0)


def kernels(xla):
    """The name of the kernel in each call that was compiled."""
    return [name for _, text in xla.modules for name in re.findall(r"call @(devplace_\w+)", text)]


def left_to_xla(xla):
    pattern = r"stablehlo\.(while|case|dot_general)|@(lapack)"
    return {"".join(found) for _, text in xla.modules for found in re.findall(pattern, text)}


def assert_one_kernel(f, args, xla, tol=1e-3):
    xla.forget()
    got = devplace.jit(on_cpu(f))(*args)
    assert len(kernels(xla)) == 1 and not left_to_xla(xla)
    assert_same(got, by_lapack(f, *args), tol)


# Loops.


def filter_step(f, h, state, y):
    x, p = f @ state[0], f @ state[1] @ f.T + 0.1 * jnp.eye(len(f))
    s = h @ p @ h.T + jnp.eye(len(h))
    root, r = jnp.linalg.cholesky(s), y - h @ x
    gain, z = jsl.cho_solve((root, True), h @ p).T, jsl.solve_triangular(root, r, lower=True)
    return (x + gain @ r, p - gain @ s @ gain.T), -z @ z / 2 - jnp.log(jnp.diag(root)).sum()


def kalman(f, h, ys, wrap=lambda f: f):
    start = jnp.zeros(len(f)), jnp.eye(len(f))
    return lax.scan(lambda state, y: wrap(filter_step)(f, h, state, y), start, ys)[1].sum()


def filters(steps=100):
    return normal(COUNT, 5, 5) / 5, normal(COUNT, 3, 5, seed=1), normal(COUNT, steps, 3, seed=2)


@pytest.mark.parametrize(
    "f",
    [kalman, jax.grad(kalman), jax.grad(lambda *args: kalman(*args, jax.checkpoint), (0, 2))],
    ids=["value", "gradient", "checkpoint"],
)
@pytest.mark.quick_every(3)
def test_a_batch_of_filters_is_one_kernel(f, xla):
    assert_one_kernel(jax.vmap(f), filters(), xla)


@pytest.mark.slow
def test_the_gradient_of_what_the_filters_share_is_summed_after_the_loop(xla):
    def loss(f, h, ys):
        return jax.vmap(kalman, (None, 0, 0))(f, h, ys).sum()

    f, h, ys = filters()
    assert_one_kernel(jax.grad(loss), (f[0], h, ys), xla)


@pytest.mark.parametrize(
    "start, add, waits",
    [
        (0.0, lambda total, x: total / 2 - x.T @ np.tri(3), True),
        (1.0, lambda total, x: total + x, False),
        (0.0, lambda total, x: total + x + 1, False),
        (0.0, lambda total, x: total + x * x, False),
        (0.0, lambda total, x: total + jnp.tanh(x), False),
    ],
)
@pytest.mark.quick_every(2)
def test_only_a_linear_sum_over_the_batch_waits(start, add, waits, light_batches_too, xla):
    def f(a):
        def step(state, _):
            return (jnp.sin(state[0] @ a), add(state[1], state[0].sum(0))), state[1]

        return lax.scan(step, (a, jnp.full((3, 3), start)), length=3)

    got = devplace.jit(on_cpu(f))(normal(COUNT, 3, 3))
    assert ("while" not in left_to_xla(xla)) == waits
    assert_same(got, by_lapack(f, normal(COUNT, 3, 3)), 1e-3)


def test_a_loop_under_two_vmaps_that_share_different_things(light_batches_too, xla):
    def f(a, b):
        def step(c, _):
            c = jnp.linalg.solve(a @ a.T + c @ c.T + jnp.eye(3), b)
            return c, jnp.linalg.eigvalsh(c)

        return lax.scan(step, a, length=3)

    grid = jax.vmap(jax.vmap(f, (None, 0)), (0, None))
    assert_one_kernel(grid, (normal(3, 3, 3), normal(COUNT, 3, 3, seed=1)), xla)


@pytest.mark.slow
def test_the_gradient_of_a_loop_of_lu_factors_is_one_kernel(light_batches_too, xla):
    def f(a):
        def step(c, _):
            return jsl.lu_solve(jsl.lu_factor(c + 5 * jnp.eye(4)), a), None

        return jnp.linalg.det(lax.scan(step, a, length=2)[0] + jnp.eye(4))

    assert_one_kernel(jax.vmap(jax.grad(f)), [normal(COUNT, 4, 4) / 2], xla)


def test_trips_count_toward_a_kernel():
    def found(steps):
        (segment,) = devplace.jit(on_cpu(jax.vmap(kalman))).plan(*filters(steps)).segments
        return {eqn.primitive.name for eqn in segment.kernels}

    assert found(2) == set() and found(100) == {"cholesky", "dot_general", "triangular_solve"}


@pytest.mark.slow
def test_a_loop_around_a_region_is_one_kernel(xla):
    f, args = jax.vmap(lambda *args: kalman(*args, on_cpu)), filters()
    got = devplace.jit(f, device="cpu")(*args)
    assert len(kernels(xla)) == 1 and not left_to_xla(xla)
    assert_same(got, by_lapack(jax.vmap(kalman), *args), 1e-3)


@everywhere
@pytest.mark.slow
def test_a_gradient_from_outside_the_region(run, xla):
    def gradient(on):
        return jax.grad(
            lambda f, h, ys: jnp.tanh(on("cpu")(jax.vmap(kalman))(f, h, ys) / 999).sum()
        )

    got = run(gradient(devplace.on))(*filters())
    assert kernels(xla) and "lapack" not in left_to_xla(xla)
    assert_same(got, by_lapack(gradient(unplaced), *filters()), 1e-3)


def test_iterations_that_end_at_different_times(light_batches_too, xla):
    def root(a, b):
        def f(x):
            return a @ x + jnp.tanh(x) - b

        def advance(state):
            return state[0] + 1, state[1] - jnp.linalg.solve(jax.jacfwd(f)(state[1]), f(state[1]))

        return lax.while_loop(lambda state: abs(f(state[1])).max() > 1e-2, advance, (0, 0 * b))

    args = normal(COUNT, 3, 3) / 4 + 2 * jnp.eye(3), 3 * normal(COUNT, 3, seed=1)
    assert_one_kernel(jax.vmap(root), args, xla)
    assert len(set(by_lapack(jax.vmap(root), *args)[0].tolist())) > 1


def test_a_loop_that_mixes_matrices_has_a_kernel_for_each_trip(light_batches_too, xla):
    def f(a):
        def step(c, _):
            c = jnp.linalg.inv(jnp.tanh(c) + 4 * jnp.eye(3)) * np.arange(3)
            return c - c.mean(0), c[:, 0]

        return lax.scan(step, a, length=3)

    got = devplace.jit(on_cpu(f))(normal(COUNT, 3, 3))
    assert len(kernels(xla)) == 1 and left_to_xla(xla) == {"while"}
    assert_same(got, by_lapack(f, normal(COUNT, 3, 3)), 1e-3)


def test_an_update_in_a_loop_copies_no_more_than_its_part(light_batches_too, monkeypatch):
    written, write = [], one_block.write
    monkeypatch.setattr(
        one_block, "write", lambda group: written.append(write(group)) or written[-1]
    )

    def f(a):
        def step(i, powers):
            return powers.at[i].set(jnp.tanh(powers[i - 1] @ a))

        return lax.fori_loop(1, 400, step, jnp.ones((400, 2, 2)))

    x = normal(COUNT, 2, 2) / 4
    assert_same(devplace.jit(on_cpu(jax.vmap(f)))(x), by_lapack(jax.vmap(f), x), 1e-3)
    (block,) = written
    assert block.scratch_bytes == 400 * 2 * 2 * 4 * block.lanes


@pytest.mark.parametrize("trips", [1, 300])
def test_whether_an_eigh_gets_a_kernel_does_not_depend_on_the_trips(trips):
    """JAX may lift one that it computes again out of its loop, and the signs must then agree."""

    def has_kernel(*shape):
        def f(a):
            return lax.fori_loop(0, trips, lambda _, a: jnp.linalg.eigh(a)[1], a)

        (segment,) = devplace.jit(on_cpu(f)).plan(np.ones(shape, "f")).segments
        return bool(segment.kernels)

    assert has_kernel(64, 3, 3) and not has_kernel(64, 2, 2)


def random_function(rng, depth):
    """A function of three square matrices and a shared counter, which gives three more."""
    steps = [(random_step(rng, depth), rng.sample(range(3), 3)) for _ in range(rng.randint(1, 3))]

    def f(xs, i):
        for step, order in steps:
            xs = step(*(xs[k] for k in order), i)
        return tuple(xs)

    return f


def random_step(rng, depth):
    def own(a):
        return jnp.argmax(a[0])

    def solve(a, b):
        return jnp.linalg.solve(jnp.tanh(a) / len(a) + 2 * jnp.eye(len(a)), b)

    leaves = [
        lambda a, b, c, i: (jnp.sin(a @ b), b, c),
        lambda a, b, c, i: (b, a.T, c),
        lambda a, b, c, i: (a, a, c),
        lambda a, b, c, i: (solve(a, b), a, c),
        lambda a, b, c, i: (a.at[i].set(b[0]), a[::-1], c),
        lambda a, b, c, i: (a.at[:, i].add(a[i - 1], mode="drop") / 2, b, c),
        lambda a, b, c, i: (a.at[own(b)].multiply(0.5), b, c + a[own(c), i] / 4),
        lambda a, b, c, i: (jnp.tril(a) / 2 + jnp.diag(jnp.diag(b)) / 3, b, jnp.cumsum(c, 0) / 4),
        lambda a, b, c, i: (jnp.ones_like(a) * (i % 3), jnp.concatenate([b[1:], a[:1]]), c),
    ]
    if not depth or rng.random() < 0.4:
        return rng.choice(leaves)
    f, g, reverse = random_function(rng, depth - 1), random_function(rng, 0), rng.random() < 0.5

    def scan(a, b, c, i):
        def trip(xs, given):
            new = f((xs[0] / 2 + given[1], *xs[1:]), given[0])
            return new, xs[0][0] - new[1][0]

        xs, rows = lax.scan(trip, (a, b, c), (jnp.arange(len(a)), c), reverse=reverse)
        return xs[0], rows, xs[2]

    def closed_over(a, b, c, i):
        return (*lax.fori_loop(0, 3, lambda k, xs: f((*xs, a), k)[:2], (a, b)), c)

    return rng.choice(
        [
            scan,
            closed_over,
            lambda a, b, c, i: lax.fori_loop(0, i % 3, lambda k, xs: f(xs, k), (a, b, c)),
            lambda a, b, c, i: lax.fori_loop(0, own(a), lambda k, xs: f(xs, i), (a, b, c)),
            lambda a, b, c, i: lax.switch(i - 1, [f, g, lambda xs, i: xs], (a, b, c), i),
            lambda a, b, c, i: lax.cond(own(a) > 0, f, g, (a, b, c), i),
            lambda a, b, c, i: jax.checkpoint(f)((a, b, c), i),
        ]
    )


def check_a_random_program(seed):
    rng = random.Random(seed)
    body, side, axis = random_function(rng, 2), rng.choice([2, 3, 5]), rng.randrange(2)

    def f(a, b, c):
        def trip(xs, i):
            return body((jnp.tanh(xs[0] @ xs[1]), xs[1], xs[2] / 2), i), (xs[0], 2 * i)

        return lax.scan(trip, (a, b, c), jnp.arange(3))

    args = np.random.default_rng(seed).normal(size=(3, COUNT, side, side)) / 2
    has_gradient = "while" not in str(jax.make_jaxpr(f)(*args[:, 0]))
    is_shared = rng.random() < 0.5
    args = *args[:2], args[2, 0] if is_shared else args[2]
    batched = forward = jax.vmap(f, (0, 0, None if is_shared else 0), axis)
    if has_gradient and rng.random() < 0.7:
        batched = jax.grad(lambda *args: sum(x.sum() for x in forward(*args)[0]), (0, 1, 2))
    got, want = devplace.jit(on_cpu(batched))(*args), by_lapack(batched, *args)
    for x, y in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        assert (x.shape, x.dtype) == (y.shape, y.dtype)
        np.testing.assert_allclose(x, y, rtol=1e-6, atol=1e-6)


@pytest.mark.slow
@settings(max_examples=max(settings().max_examples // 5, 5))
@given(st.integers(0, 2**16))
def test_a_random_program_with_loops_is_plain_jaxs(seed):
    """In float64, so that rounding turns no `argmax`."""
    with pytest.MonkeyPatch.context() as patch, jax.enable_x64(True):
        patch.setattr(limits, "FEWEST_FLOPS", 0)
        check_a_random_program(seed)


# The work around the matrices.


def beside_a_product(f):
    """`f` of each row of a batch, in a loop whose product of zeros makes it a kernel."""

    def run(a, *xs):
        def trip(a, _):
            return a @ a, f(*(jnp.where(a[0, 0] == 0, x, 1) for x in xs))

        return lax.scan(trip, a, length=1)[1]

    return jax.vmap(run)


FUNCTIONS = "exp exp2 expm1 log log2 log1p tanh sin cos arctan sinh cbrt floor ceil rint".split()


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.quick_every(2)
def test_elementary_functions_are_right_to_a_few_roundings(dtype, light_batches_too, xla):
    rng, info = np.random.default_rng(0), np.finfo(dtype)
    special = [0, 1, np.inf, np.nan, info.max, info.tiny * 2, np.log(info.max) - 0.01, 0.5, 2.5]
    sizes = [
        special,
        np.exp2(rng.uniform(info.minexp + 2, info.maxexp - 1, 2000)),
        np.exp2(rng.uniform(-12, 14, 6000)),
        np.arange(1, 2600) * np.pi / 2,
    ]
    x = np.resize(np.concatenate([*sizes, *(-np.array(s) for s in sizes)]), (COUNT, 320))
    x = x.astype(dtype)

    def f(x):
        return {name: getattr(jnp, name)(x) for name in FUNCTIONS}

    with jax.enable_x64(dtype == "float64"):
        got = devplace.jit(on_cpu(beside_a_product(f)))(np.zeros((COUNT, 2, 2), dtype), x)
    assert len(kernels(xla)) == 1 and not left_to_xla(xla)
    for name in FUNCTIONS:
        with np.errstate(all="ignore"):
            want = getattr(np, name)(x.astype(np.longdouble)).astype(dtype)
        found, is_zero = np.asarray(got[name])[:, 0], (want == 0) & (x == 0)
        np.testing.assert_allclose(found, want, 3 * info.eps, 2 * info.tiny, err_msg=name)
        assert (np.signbit(found[is_zero]) == np.signbit(want[is_zero])).all(), name


def integers(i, j):
    few = i.clip(-9, 9)
    return lax.div(i, j), lax.rem(i, j), i ^ j, jnp.sign(i), few**3, i.max(), i.astype(bool)


def reals(x, y):
    places = x.argmax(), y.argmin(), lax.cummax(x, reverse=True), jnp.cumprod(y[:3])
    return x.astype(int), lax.round(x), x % y, abs(x) ** y, y**-5, jax.nn.sigmoid(x), *places


def complexes(x, y):
    z, w = lax.complex(x, y), lax.complex(y, x[::-1])
    return abs(z), jnp.sqrt(z), z / w, jnp.exp(z), jnp.sign(z), z.astype(bool)


def indexing(x, i):
    a = x.reshape(-1, 2)
    read = x.at[i].get(mode="fill"), a.at[i[:3]].get(mode="clip"), x[:3].at[i].get(mode="clip")
    order = lax.linalg.lu_pivots_to_permutation(abs(i[:5]) % 7, 7)
    return *read, order, x.at[i].add(x), a.at[i[0]].set(7.0, mode="clip"), x[:4].at[i].max(x)


def assembling(x, y):
    parts = jnp.split(jnp.tile(x, 2), [3]), jnp.unstack(jnp.stack([x, y], 1)[:3], axis=1)
    parts += (lax.pad(x, 7.0, [(-3, 2, 1)]), x**0)
    return parts, jnp.polyval(y[:3], x), lax.select_n(jnp.int32(y > 0) * 2, x, y, -x)


def operands(kind, seed):
    rng = np.random.default_rng(seed)
    odd = {
        "i": [0, -1, -(2**31), 2**31 - 1],
        "f": [0, np.inf, -np.inf, np.nan, 1e30, 2.5],
        "z": [0],
    }
    x = rng.integers(-30, 30, (COUNT, 24)) if kind == "i" else 3 * rng.normal(size=(COUNT, 24))
    x = np.where(rng.random(x.shape) < 0.1, rng.choice(odd[kind], x.shape), x)
    return x.astype("i" if kind == "i" else "f")


@pytest.mark.parametrize(
    "f, kinds",
    [(integers, "ii"), (reals, "ff"), (complexes, "zz"), (indexing, "zi"), (assembling, "zz")],
)
def test_a_rule_gives_what_xla_does(f, kinds, light_batches_too, xla):
    args = np.zeros((COUNT, 2, 2), "f"), *map(operands, kinds, range(2))
    got = devplace.jit(on_cpu(beside_a_product(f)))(*args)
    assert len(kernels(xla)) == 1 and not left_to_xla(xla)
    want = by_lapack(beside_a_product(f), *args)
    for x, y in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        assert x.dtype == y.dtype
        np.testing.assert_allclose(x, y, rtol=2e-5, atol=1e-5)


# Compiling and loading.


def test_a_sweep_over_python_numbers_has_one_kernel(light_batches_too, xla):
    def damped(scale, most):
        def step(state):
            return state[0] + 1, jnp.linalg.inv(state[1] * scale + 9 * scale * jnp.eye(3))

        return lambda a: lax.while_loop(lambda state: state[0] < most, step, (0, a))

    for f in (damped(1.5, 2), damped(2.0, 3), damped(0.7, 5)):
        assert_same(devplace.jit(on_cpu(f))(normal(COUNT, 3, 3)), by_lapack(f, normal(COUNT, 3, 3)))
    assert len(kernels(xla)) == 3 and len(set(kernels(xla))) == 1


def test_equal_decompositions_in_a_row_are_written_once(monkeypatch, xla):
    written, write = [], one_block.write
    monkeypatch.setattr(one_block, "write", lambda group: written.append(group) or write(group))

    def f(a):
        for _ in range(16):
            u, s, vh = jnp.linalg.svd(a)
            a = u * jnp.sqrt(s)[:, None] @ vh
        return a

    got = devplace.jit(on_cpu(f))(normal(COUNT, 3, 3))
    assert len(kernels(xla)) == 16 and len(written) == 1
    assert_same(got, by_lapack(f, normal(COUNT, 3, 3)), 1e-3)


def with_a_table(a):
    return jnp.linalg.inv(jax.jit(lambda a: a + 5 * np.eye(3, dtype="f"))(a))


def mixing(a):
    return with_a_table(a - a.mean(0))


HOLDERS = {
    "expm": jax.checkpoint(jsl.expm),
    "a checkpoint's gradient": jax.grad(lambda a: (jax.checkpoint(with_a_table)(a) ** 2).sum()),
    "a scan": lambda a: lax.scan(lambda c, _: (jax.checkpoint(mixing)(c), c), a, length=2),
    "a while": lambda a: lax.while_loop(lambda c: abs(c).max() > 1, mixing, a),
    "a cond": lambda a: lax.cond(a.sum() < 1e9, mixing, jnp.negative, a),
}


@pytest.mark.parametrize("name", HOLDERS)
@pytest.mark.quick_every(2)
def test_a_kernel_runs_inside_whatever_holds_constants(name, light_batches_too, xla):
    f, x = HOLDERS[name], normal(COUNT, 3, 3) / 2
    got = devplace.jit(on_cpu(f))(x)
    assert kernels(xla) and "lapack" not in left_to_xla(xla)
    assert_same(got, by_lapack(f, x), 1e-3)


def test_a_checkpoint_keeps_its_barrier(light_batches_too, xla):
    f = jax.value_and_grad(lambda a: (jax.checkpoint(with_a_table)(a) ** 2).sum())
    devplace.jit(on_cpu(f))(normal(COUNT, 3, 3))
    assert xla.where("optimization_barrier") and len(kernels(xla)) == 2


def test_a_kernel_that_cannot_be_loaded_leaves_the_work_to_lapack(
    light_batches_too, monkeypatch, xla
):
    def refuse(name, text):
        raise RuntimeError("no such symbol")

    assert linking.is_available()
    monkeypatch.setattr(linking, "_link", refuse)
    monkeypatch.setattr(linking, "_loaded", {})
    monkeypatch.setattr(linking, "_failures", [])
    x = normal(COUNT, 3, 3)
    with pytest.warns(UserWarning, match="use LAPACK.*no such symbol") as caught:
        got = [devplace.jit(on_cpu(f))(x) for f in (with_a_table, HOLDERS["a cond"])]
    assert len(caught) == 1 and not kernels(xla)
    assert_same(got, [by_lapack(with_a_table, x), by_lapack(HOLDERS["a cond"], x)], 1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    "change, printed",
    [
        ("devplace._kernels.linking._HAS_JITLINK = False", "0 True True"),
        ("sys.modules['llvmlite'] = None", "1 False True"),
    ],
    ids=["as on Windows", "without llvmlite"],
)
def test_other_systems(change, printed):
    program = f"""
        import sys, warnings, jax, jax.numpy as jnp, numpy as np, devplace
        {change}
        f = lambda a: jnp.arctan(jnp.linalg.inv(a))
        x = np.tile(2 * np.eye(3, dtype="f"), (9999, 1, 1))
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            placed = devplace.jit(devplace.on("cpu")(f))
            y, _ = placed(x), placed(x[1:])
        print(len(caught), "kernels" in str(placed.plan(x)), np.allclose(y, f(x)))
    """
    assert python(program).strip() == printed
