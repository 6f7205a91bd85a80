"""The kernels' decompositions are as right as LAPACK's, matrix by matrix, on hard input too."""

import itertools

import jax
import jax.numpy as jnp
import jax.scipy.linalg as jsl
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax
from matrices import adjoint, awkward, distance, gaussian, mixed, size, unorthogonality, wide
from support import assert_same, by_lapack

import devplace
from devplace._core import cores
from devplace._kernels import bands, thin

on_cpu = devplace.on("cpu")
DTYPES = ["float32", "float64", "complex64", "complex128"]
COUNT = 211
"""A prime, so that the last block is not full."""


pytestmark = pytest.mark.usefixtures("light_batches_too")


def both_ways(f, *args):
    with jax.enable_x64(args[0].real.dtype == np.float64):
        ours = devplace.jit(on_cpu(f))
        assert any(segment.kernels for segment in ours.plan(*args).segments)
        got, want = jax.tree.leaves(ours(*args)), jax.tree.leaves(by_lapack(f, *args))
    assert [(x.shape, x.dtype) for x in got] == [(x.shape, x.dtype) for x in want]
    return [*map(np.asarray, got)], [*map(np.asarray, want)]


def assert_as_accurate(errors, a, got, want):
    worst, allowed = (np.max(errors(*wide([a, *found])), axis=1) for found in (got, want))
    assert (worst <= 3 * allowed + 3 * min(a.shape[1:]) * np.finfo(a.dtype).eps).all()


def cases(test):
    """Each case compiles a kernel, so a quick run has few. The `thorough` profile has 50."""
    sides, count = st.integers(1, 11), max(settings().max_examples // 5, 5)
    drawn = given(sides, sides, st.sampled_from(DTYPES), st.booleans(), st.integers(0, 2**16))
    return settings(max_examples=count)(drawn(test))


@cases
def test_svd_is_as_accurate_as_lapacks(m, n, dtype, full, seed):
    def errors(a, u, s, vh):
        k = s.shape[1]
        product = u[..., :k] * s[:, None] @ vh[:, :k]
        return [distance(product, a), unorthogonality(u), unorthogonality(adjoint(vh))]

    a = mixed(np.random.default_rng(seed), COUNT, m, n, dtype)
    got, want = both_ways(lambda a: jnp.linalg.svd(a, full_matrices=full), a)
    assert_as_accurate(errors, a, got, want)
    assert (got[1] >= 0).all() and (np.diff(got[1]) <= 0).all()


@cases
def test_eigh_is_as_accurate_as_lapacks_and_reads_one_triangle(_, n, dtype, lower, seed):
    def errors(a, v, w):
        return [distance(v * w[:, None] @ adjoint(v), a), unorthogonality(v)]

    a = mixed(np.random.default_rng(seed), COUNT, n, n, dtype, hermitian=True)
    read = np.where(np.tri(n, dtype=bool) if lower else np.tri(n, dtype=bool).T, a, np.nan)
    got, want = both_ways(lambda a: lax.linalg.eigh(a, lower=lower, symmetrize_input=False), read)
    assert_as_accurate(errors, a, got, want)
    assert (got[1][:, 1:] >= got[1][:, :-1]).all()


@cases
def test_qr_is_as_accurate_as_lapacks_and_has_its_signs(m, n, dtype, full, seed):
    rng = np.random.default_rng(seed)
    a = mixed(rng, COUNT, m, n, dtype)
    a[:40] = gaussian(rng, dtype, 40, m, n)
    a[:10] = np.triu(a[:10])
    got, want = both_ways(lambda a: lax.linalg.qr(a, full_matrices=full), a)
    assert_as_accurate(lambda a, q, r: [distance(q @ r, a), unorthogonality(q)], a, got, want)
    assert_same([x[:40] for x in got], [x[:40] for x in want], 1e-3)
    assert not np.tril(got[1], -1).any()


@cases
def test_lu_is_as_accurate_as_lapacks_and_has_its_pivots(m, n, dtype, _, seed):
    def errors(a, lu, pivots, order):
        k, rows = min(m, n), order.real.astype(int)[..., None]
        product = (np.tril(lu, -1) + np.eye(m, n))[..., :k] @ np.triu(lu)[:, :k]
        return [np.nan_to_num(distance(product, np.take_along_axis(a, rows, 1)), nan=np.inf)]

    rng = np.random.default_rng(seed)
    a = mixed(rng, COUNT, m, n, dtype)
    a[:40], a[40] = gaussian(rng, dtype, 40, m, n), 1
    got, want = both_ways(lax.linalg.lu, a)
    assert_as_accurate(errors, a, got, want)
    assert np.isfinite(got[0]).all()
    assert_same([x[:41] for x in got], [x[:41] for x in want], 1e-3)


@cases
def test_cholesky_is_lapacks(_, n, dtype, upper, seed):
    x = gaussian(np.random.default_rng(seed), dtype, COUNT, n, n)
    a = (x @ adjoint(x) + np.eye(n)).astype(dtype)
    a[::7, -1, -1] *= -1
    got, want = both_ways(lambda a: jnp.linalg.cholesky(a, upper=upper), a)
    assert np.isnan(got[0][::7, 0, 0]).all()
    assert_same(got, want, 100 * np.finfo(dtype).eps, floor=0)


def test_triangular_systems_of_every_form():
    names = ["left_side", "lower", "transpose_a", "conjugate_a"]

    def solve(a, b):
        for i, flags in enumerate(itertools.product([False, True], repeat=4)):
            options = dict(zip(names, flags, strict=True), unit_diagonal=i % 3 == 0)
            yield lax.linalg.triangular_solve(a, b if flags[0] else b.mT, **options)

    rng = np.random.default_rng(0)
    a, b = gaussian(rng, "F", COUNT, 5, 5) + 6 * np.eye(5), gaussian(rng, "F", COUNT, 5, 1)
    assert_same(*both_ways(lambda a, b: [*solve(a, b)], a.astype("F"), b.astype("F")), 1e-5)


def eig_errors(a, w, left, right):
    scale = np.where(size(a) > 0, size(a), 1)
    pairs = (a, right, w), (adjoint(a), left, w.conj())
    lengths = [abs(np.linalg.norm(v, axis=1) - 1).max(1) for v in (left, right)]
    return [size(b @ v - v * x[:, None]) / scale for b, v, x in pairs] + lengths


ITERATIONS = {
    "svd": (
        lambda a: jnp.linalg.svd(a, full_matrices=False),
        lambda a, u, s, vh: [
            distance(u * s[:, None] @ vh, a),
            unorthogonality(u),
            unorthogonality(adjoint(vh)),
        ],
    ),
    "eigh": (
        jnp.linalg.eigh,
        lambda a, w, v: [distance(v * w[:, None] @ adjoint(v), a), unorthogonality(v)],
    ),
    "eig": (lax.linalg.eig, eig_errors),
    "schur": (
        lax.linalg.schur,
        lambda a, t, z: [distance(z @ t @ adjoint(z), a), unorthogonality(z)],
    ),
}


def on_awkward_matrices(name, m, n, dtype, count):
    """Checks the errors on each kind. Gives the matrices, their kinds and the results."""
    f, errors = ITERATIONS[name]
    rng = np.random.default_rng(m * n)
    kinds = awkward(rng, count, m, n, dtype, hermitian=name == "eigh")
    order = rng.permutation(count * len(kinds))
    a, names = np.concatenate([*kinds.values()])[order], np.repeat([*kinds], count)[order]
    got, want = both_ways(f, a)
    ours, theirs = (
        np.stack(errors(*(x.astype(np.result_type(x, "d")) for x in (a, *found))))
        for found in (got, want)
    )
    slack = 4 * min(m, n) * np.finfo(dtype).eps
    for kind in kinds:
        worst, allowed = ours[:, names == kind].max(1), np.nanmax(theirs[:, names == kind], 1)
        assert (worst <= 4 * allowed + slack).all(), kind
    return a, names, got


@pytest.mark.parametrize(
    ("m", "n", "dtype", "count"),
    [
        (6, 6, "f", 1000),
        (4, 4, "f", 1000),
        (12, 13, "d", 200),
        (9, 7, "D", 100),
        (5, 24, "F", 100),
        (100, 3, "f", 8),
        (13, 130, "d", 4),
        (71, 50, "f", 4),
    ],
)
@pytest.mark.quick_every(8)
def test_svd_converges_on_awkward_matrices(m, n, dtype, count):
    _, _, (_, s, _) = on_awkward_matrices("svd", m, n, dtype, count)
    assert (s >= 0).all() and (np.diff(s) <= 0).all()


@pytest.mark.parametrize(
    ("n", "dtype", "count"),
    [(7, "f", 1000), (4, "F", 500), (13, "D", 100), (33, "d", 20), (128, "f", 4)],
)
@pytest.mark.quick_every(5)
def test_eigh_converges_on_awkward_matrices(n, dtype, count):
    _, _, (w, _) = on_awkward_matrices("eigh", n, n, dtype, count)
    assert (w[:, 1:] >= w[:, :-1]).all()


@pytest.mark.parametrize(
    ("n", "dtype", "count"),
    [
        (6, "f", 1000),
        (1, "f", 8),
        (2, "d", 200),
        (3, "F", 1000),
        (4, "d", 1000),
        (11, "D", 100),
        (24, "f", 20),
        (128, "f", 4),
    ],
)
@pytest.mark.quick_every(8)
def test_eig_has_lapacks_accuracy_and_conventions(n, dtype, count):
    a, kinds, (w, *vectors) = on_awkward_matrices("eig", n, n, dtype, count)
    lower = kinds == "lower"
    np.testing.assert_array_equal(np.sort(w[lower]), np.sort(a[lower].diagonal(0, 1, 2)))
    for v in vectors:
        largest_real = np.where(v.imag == 0, abs(v), 0).max(1)
        assert (largest_real >= abs(v).max(1) * (1 - 20 * np.finfo(dtype).eps)).all()
    if np.dtype(dtype).kind == "f":
        is_upper = w.imag > 0
        assert not is_upper[:, -1].any() and is_upper.sum() == (w.imag < 0).sum()
        for x in (w[..., None], *(v.swapaxes(1, 2) for v in vectors)):
            np.testing.assert_array_equal(x[is_upper].conj(), np.roll(x, -1, 1)[is_upper])
            assert not x[w.imag == 0].imag.any()


@pytest.mark.parametrize(
    ("n", "dtype", "count"),
    [(5, "f", 1000), (6, "F", 500), (3, "D", 500), (17, "d", 40), (96, "D", 4)],
)
@pytest.mark.quick_every(5)
def test_schur_has_lapacks_accuracy_and_form(n, dtype, count):
    _, _, (t, _) = on_awkward_matrices("schur", n, n, dtype, count)
    below, diagonal, above = (t.diagonal(k, 1, 2) for k in (-1, 0, 1))
    is_block = below != 0
    assert not np.tril(t, -2).any() and not (is_block[:, 1:] & is_block[:, :-1]).any()
    assert is_block.any() == (np.dtype(dtype).kind == "f")
    assert (diagonal[:, 1:] == diagonal[:, :-1])[is_block].all()
    assert (np.sign(below) == -np.sign(above))[is_block].all()


@pytest.mark.slow
@pytest.mark.parametrize("f", [jnp.linalg.svdvals, jnp.linalg.eigvalsh, jnp.linalg.eigvals])
def test_small_values_keep_their_digits_beside_a_large_block(f):
    rng = np.random.default_rng(0)
    a, turns = np.zeros((COUNT, 8, 8)), np.linalg.qr(rng.normal(size=(2, COUNT, 4, 4)))[0]
    small, large = turns * np.arange(1, 5) @ adjoint(turns)
    a[:, :4, :4], a[:, 4:, 4:] = 1e9 * large, small
    (got,), _ = both_ways(f, a.astype("f"))
    assert_same(np.sort(got.real)[:, :4], np.tile(np.arange(1, 5, dtype="f"), (COUNT, 1)), 1e-5)


@pytest.mark.slow
def test_balancing_keeps_the_values_of_a_badly_scaled_matrix():
    rng = np.random.default_rng(0)
    a = rng.normal(size=(COUNT, 5, 5)) / 8 + np.diag(np.arange(5.0))
    rows = 2.0 ** rng.integers(-24, 25, (COUNT, 5, 1))
    (got,), _ = both_ways(jnp.linalg.eigvals, (a * rows / adjoint(rows)).astype("f"))
    assert_same(got, np.sort(np.linalg.eigvals(a)).astype("F"), 1e-4)


@pytest.mark.slow
def test_a_long_matrix_is_as_accurate_as_a_short_one():
    """Sums of equal terms are where rounding adds up."""
    a = gaussian(np.random.default_rng(0), "f", 64, 20011, 2).astype("f")
    a[::2] = a[::2, :1]
    f, errors = ITERATIONS["svd"]
    got, _ = both_ways(f, a)
    residual, *skews = errors(*(x.astype("d") for x in (a, *got)))
    # The residual is relative to the largest entry, and rounding to the norm.
    assert np.max([residual / np.sqrt(a[0].size), *skews]) < 30 * np.finfo("f").eps


@pytest.mark.slow
def test_the_last_panel_may_have_a_single_row(monkeypatch):
    monkeypatch.setattr(thin, "_PANEL_ENTRIES", (0, 0))  # Then each takes 16 new rows.
    a = gaussian(np.random.default_rng(0), "d", 64, 2, 2 + 16 * 20 + 1)
    f, errors = ITERATIONS["svd"]
    assert np.max(errors(a, *both_ways(f, a)[0])) < 1e-14


@pytest.mark.slow
@pytest.mark.parametrize("f", [jnp.linalg.svdvals, jnp.linalg.eigvalsh])
def test_a_matrix_that_does_not_converge_gives_nans(f, monkeypatch):
    monkeypatch.setattr(bands, "most_sweeps", lambda n: 2)
    a = gaussian(np.random.default_rng(0), "f", COUNT, 6, 6).astype("f")
    a[::2] *= np.eye(6, dtype="f")
    (got,), (want,) = both_ways(lambda a: f(a), a)
    assert np.isnan(got[1::2]).all()
    assert_same(got[::2], want[::2])


@pytest.mark.parametrize(("n", "dtype"), [(7, "F"), (2, "f"), (12, "d")])
@pytest.mark.quick_every(3)
def test_hessenberg_is_lapacks(n, dtype):
    a = gaussian(np.random.default_rng(0), dtype, COUNT, n, n).astype(dtype)
    a[::5] = np.triu(a[::5], -1)
    got, want = both_ways(lambda a: (lax.linalg.hessenberg(a), jsl.hessenberg(a, calc_q=True)), a)
    assert_same(got, want, 3000 * np.finfo(dtype).eps)


@pytest.mark.parametrize(("n", "dtype"), [(9, "f"), (1, "f"), (2, "D"), (3, "F"), (200, "d")])
@pytest.mark.quick_every(5)
def test_tridiagonal_systems_are_solved_with_pivots(n, dtype):
    rng = np.random.default_rng(0)
    below, diagonal, above = gaussian(rng, dtype, 3, COUNT, n).astype(dtype)
    b = gaussian(rng, dtype, COUNT, n, 2).astype(dtype)
    diagonal[::3, 1::2] = 0
    below[7] = diagonal[7] = 0
    below[:, 0] = above[:, -1] = np.nan
    (got,), (want,) = both_ways(lax.linalg.tridiagonal_solve, below, diagonal, above, b)
    assert np.isnan(got[7]).all() and np.isnan(want[7]).all()
    product = diagonal[..., None] * got
    product[:, 1:] += below[:, 1:, None] * got[:, :-1]
    product[:, :-1] += above[:, :-1, None] * got[:, 1:]
    assert (np.delete(size(product - b) / size(want), 7) < 20 * np.finfo(dtype).eps).all()


@pytest.mark.slow
def test_eliminations_beyond_a_few_tiles():
    a = gaussian(np.random.default_rng(0), "d", 67, 47, 47)

    def f(a):
        return lax.linalg.lu(a), jnp.linalg.cholesky(a @ a.mT), jnp.linalg.qr(a), jnp.linalg.inv(a)

    assert_same(*both_ways(f, a), 1e-8)


@pytest.mark.slow
def test_the_square_root_is_one_kernel(xla):
    a = (gaussian(np.random.default_rng(0), "f", COUNT, 6, 6) / 8 + np.eye(6)).astype("f")
    root = np.asarray(devplace.jit(on_cpu(jax.vmap(jsl.sqrtm)))(a))
    assert xla.on_cpu("devplace_schur") and not xla.where("stablehlo.while")
    assert_same(root @ root, a.astype("F"))


@pytest.mark.parametrize(
    "f", [jnp.linalg.svd, jnp.linalg.eig, jnp.linalg.eigh, jsl.schur, jnp.linalg.qr, jnp.linalg.inv]
)
@pytest.mark.quick_every(2)
def test_a_matrix_gets_the_same_bits_whatever_is_beside_it(f, monkeypatch):
    monkeypatch.setattr(cores, "available", lambda: 3)
    rng = np.random.default_rng(0)
    a = np.concatenate([*awkward(rng, 1251, 5, 5, "float32").values()])[:20011]
    order = rng.permutation(len(a))
    a[3, 2, 1], a[50, 0, 0] = np.nan, np.inf
    found = []
    for threads, rows in (("1", np.arange(len(a))), ("3", order)):
        monkeypatch.setenv("DEVPLACE_THREADS", threads)
        placed = devplace.jit(on_cpu(lambda a, threads=threads: jax.tree.leaves(f(a))))
        assert max(segment.threads for segment in placed.plan(a).segments) == int(threads)
        found.append([np.asarray(y)[np.argsort(rows)] for y in placed(a[rows])])
    for alone, shuffled in zip(*found, strict=True):
        assert np.isnan(alone[3]).any()
        assert np.nan_to_num(alone).tobytes() == np.nan_to_num(shuffled).tobytes()


def test_signs_do_not_turn_on_the_last_bit():
    """Equal diagonal entries are where the direction of a rotation flips."""
    a = np.tile(np.array([[1, 0.5, 0.2], [0.5, 1, 0.3], [0.2, 0.3, 1]], "f"), (COUNT, 1, 1))
    a += np.eye(3, dtype="f") * np.random.default_rng(0).integers(-2, 3, (COUNT, 3, 1)) * 2.0**-23
    vectors = devplace.jit(on_cpu(lambda a: (jnp.linalg.eigh(a)[1], jnp.linalg.svd(a)[0])))(a)
    assert all(np.ptp(np.asarray(v), axis=0).max() < 1e-4 for v in vectors)


@pytest.mark.slow
def test_order_and_signs_of_iterations_do_not_turn_on_the_last_bit():
    """Each matrix has a zero diagonal, so that noise chooses among the shifts."""
    rng = np.random.default_rng(0)
    a = np.diag([1, 2, 1.5, 3, 0.5], 1) + np.diag([2, -1, 1, 0.7, -2], -1)
    a = (a + 2.0**-23 * rng.normal(size=(COUNT, 6, 6))).astype("f")

    def f(a):
        return jnp.linalg.eig(a), jnp.linalg.eigh(a), jnp.linalg.svd(a)

    assert all(abs(y - y[0]).max() < 1e-3 for y in both_ways(f, a)[0])
