"""Heavy batches of small matrices in a CPU region run on vector kernels, as right as LAPACK."""

import itertools
import json
import re
import struct

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax
from matrices import adjoint, distance, gaussian, mixed, unorthogonality, wide
from support import RUNNERS, assert_same, everywhere, normal, python, total, unplaced

import devplace
from devplace._core import cores
from devplace._kernels import handler, limits, linking

on_cpu = devplace.on("cpu")
DTYPES = ["float32", "float64", "complex64", "complex128"]
COUNT = 211
"""A prime, so that the last block is not full."""


@pytest.fixture(scope="module", autouse=True)
def light_batches_too():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(limits, "FEWEST_FLOPS", 0)
        jax.clear_caches()
        yield
    jax.clear_caches()


def calls(xla):
    """The kernels and LAPACK routines that were compiled, such as "svd_f32" and "sgesdd"."""
    pattern = r"custom_call @(?:devplace_(\w+)_[0-9a-f]{16}|lapack_([a-z]+))"
    return sorted("".join(m) for _, text in xla.modules for m in re.findall(pattern, text))


def by_lapack(f, *args):
    return jax.jit(f)(*jax.device_put(args, jax.devices("cpu")[0]))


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


@pytest.mark.parametrize("f", [jnp.linalg.svd, jnp.linalg.eigh, jnp.linalg.qr, jnp.linalg.inv])
def test_a_matrix_gets_the_same_bits_whatever_is_beside_it(f, monkeypatch):
    monkeypatch.setattr(cores, "available", lambda: 3)
    rng = np.random.default_rng(0)
    a, order = mixed(rng, 20011, 5, 5, "float32", hermitian=True), rng.permutation(20011)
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


@everywhere
def test_the_main_job_runs_wholly_on_kernels(run, xla):
    def gradient(on):
        return jax.grad(total(lambda x: jnp.tanh(on("cpu")(jnp.linalg.pinv)(jnp.tanh(x)))))

    x = normal(COUNT, 7, 64)
    got = run(gradient(devplace.on))(x)
    # Eagerly, the forward pass also makes one product that the backward pass will need.
    products = 2 if run is RUNNERS["eager"] else 1
    assert calls(xla) == ["dot_general_f32"] * products + ["svd_f32"]
    assert not xla.where("stablehlo.dot_general")
    assert xla.on_cpu("devplace_svd") and xla.at_home()
    assert_same(got, by_lapack(gradient(unplaced), x), 1e-3)


def spd(a):
    return a @ a.mT + jnp.eye(a.shape[-1])


def in_a_loop(a):
    return lax.scan(lambda c, _: (jnp.linalg.inv(spd(c)), c[:, 0]), a, length=2)


def in_a_while_and_a_branch(a):
    def step(state):
        return state[0] + 1, lax.cond(state[0] > 0, jax.checkpoint(spd), jnp.negative, state[1])

    return lax.while_loop(lambda state: state[0] < 2, step, (0, a))


def with_a_sum_between(a):
    s = jnp.linalg.svdvals(a)
    return jnp.linalg.eigvalsh(a * (s / s.mean(0))[:, :1, None])


def with_much_around(a):
    w = jnp.linalg.eigvalsh(a)
    joined = jnp.concatenate([w[:, ::-1], jnp.pad(w[:, ::2], ((0, 0), (1, 2)))], 1)
    z = lax.complex(w, jnp.sign(w) / (1 + w**2)).conj() ** 2
    flags = jnp.isfinite(w).all(1) & ~(w > 1).any(1) | (w.min(1) != w[:, 0])
    sums = jnp.maximum(w, 0).prod(1) + lax.rsqrt(abs(w).max(1)) + (w < 0).sum(1)
    return joined.reshape(-1, 3, 3), z.real - z.imag, flags, w > 0, sums


PROGRAMS = {
    "the gradient of solve": (
        jax.grad(total(lambda a: jnp.linalg.solve(spd(a), a[:, :, :2]))),
        ["lu_f32"],
    ),
    "det": (jnp.linalg.slogdet, ["lu_f32"]),
    "lstsq": (jax.vmap(lambda a: jnp.linalg.lstsq(a[:, :2], a[:, 3])[0]), ["svd_f32"]),
    "a batch on the last axis": (
        lambda a: jax.vmap(lambda a: jnp.linalg.qr(a)[1] @ a, 2, 1)(a.transpose(1, 2, 0)),
        ["qr_f32"],
    ),
    "three batch axes": (lambda a: jnp.linalg.svdvals(jnp.stack([a, 2 * a])[:, None]), ["svd_f32"]),
    "a light batch beside": (
        lambda a: (jnp.linalg.svdvals(a), jnp.linalg.svdvals(a[:20])),
        ["sgesdd", "svd_f32"],
    ),
    "shared operands": (
        lambda a: jnp.linalg.cholesky(spd(a)) @ a[0] * np.arange(4) + a.sum(),
        ["cholesky_f32"],
    ),
    "in a loop": (in_a_loop, ["lu_f32"]),
    "in a while and a branch": (in_a_while_and_a_branch, ["dot_general_f32"]),
    "with a sum between": (with_a_sum_between, ["eigh_f32", "svd_f32"]),
    "with much around": (with_much_around, ["eigh_f32"]),
    "products of other forms": (
        lambda a: jnp.einsum("jib,kbj->bik", a.T[:, :3], a.swapaxes(0, 1)),
        ["dot_general_f32"],
    ),
}


@pytest.mark.parametrize("name", PROGRAMS)
@pytest.mark.quick_every(2)
def test_the_work_around_shares_the_kernel(name, xla):
    (f, kernels), x = PROGRAMS[name], normal(COUNT, 4, 4)
    got = devplace.jit(on_cpu(f))(x)
    assert calls(xla) == kernels
    assert_same(got, by_lapack(f, x), 1e-3)


def test_a_long_program_is_cut_into_several_kernels(xla):
    def f(a):
        for _ in range(60):
            a = (jnp.linalg.cholesky(spd(a)) * 0.5)[:, ::-1]
        return a

    x = normal(COUNT, 1, 1)
    got = devplace.jit(on_cpu(f))(x)
    assert calls(xla) == ["cholesky_f32"] * 60
    assert_same(got, by_lapack(f, x))


@pytest.mark.parametrize("side", [4, 48], ids=["kernels", "lapack"])
def test_what_xla_would_fuse_into_a_sum_is_not_stored(side, cpu):
    def spread(a, points):
        return ((jnp.linalg.eigvalsh(a)[..., None] - points) ** 2).sum((0, 1))

    a, points = jax.ShapeDtypeStruct((2048, side, side), "f"), jax.ShapeDtypeStruct((1000,), "f")
    plain = jax.jit(spread).lower(a, points).compile().memory_analysis()
    held = devplace.jit(on_cpu(spread)).plan(a, points).peak_bytes[cpu]
    assert held <= 3 * (plain.argument_size_in_bytes + plain.temp_size_in_bytes) + 2**20


def test_the_choice_follows_from_types(monkeypatch):
    monkeypatch.setattr(limits, "FEWEST_FLOPS", 1e6)

    def kernels(f, *shape, dtype="f"):
        plan = devplace.jit(f).plan(jax.ShapeDtypeStruct(shape, dtype))
        return [name for row in plan.to_dict()["steps"] for name in row.get("kernels", ())]

    svd, algorithm = on_cpu(jnp.linalg.svdvals), lax.linalg.SvdAlgorithm.QR
    assert kernels(svd, 4096, 7, 64) == ["svd"]
    assert kernels(on_cpu(lambda a: a @ a), 10**5, 3, 3) == ["dot_general"]
    for shape in [(16, 7, 64), (100, 2, 2), (4096, 129, 129), (4096, 40, 5000), (4096, 0, 3)]:
        assert kernels(svd, *shape) == []
    assert kernels(on_cpu(lambda a: lax.linalg.svd(a, algorithm=algorithm)), 4096, 8, 8) == []
    assert kernels(on_cpu(lambda a: lax.linalg.qr(a, pivoting=True)), 4096, 8, 8) == []
    assert kernels(on_cpu(lambda a: a @ a), 10**5, 3, 3, dtype="i") == []
    assert kernels(on_cpu(lambda a: a @ a), 1000, 48, 48) == []
    assert kernels(lambda a: jnp.linalg.svdvals(devplace.transfer(a, "cpu")), 4096, 8, 8) == []


def test_a_plan_says_what_runs_on_kernels():
    plan = devplace.jit(on_cpu(jnp.linalg.inv)).plan(normal(COUNT, 3, 3))
    assert "(kernels)" in str(plan)
    assert "on kernels for lu, triangular_solve" in " ".join(plan.explain().split())
    (segment,) = [row for row in json.loads(json.dumps(plan.to_dict()))["steps"] if "main" in row]
    assert segment["kernels"] == ["lu", "triangular_solve"]


def test_kernels_compile_for_arm(monkeypatch):
    texts, real = [], handler.module
    monkeypatch.setattr(handler, "module", lambda *args: texts.append(real(*args)) or texts[-1])
    names = ["svd", "eigh", "qr", "cholesky", "inv"]
    devplace.jit(on_cpu(lambda a: [getattr(jnp.linalg, f)(a) for f in names]))(normal(64, 5, 5))
    machines = [
        struct.unpack_from("<H", linking.machine_code(t, "aarch64-linux-gnu"), 18) for t in texts
    ]
    assert machines == [(183,)] * 5  # ELF's number for AArch64.


@pytest.mark.slow
def test_without_an_accelerator_and_from_the_persistent_cache(tmp_path):
    """On a machine with a CPU alone, a region under `jax.jit` is part of that jit's own program."""
    program = f"""
        import sys, jax, jax.numpy as jnp, numpy as np, devplace
        jax.config.update("jax_platforms", "cpu")
        jax.config.update("jax_compilation_cache_dir", {str(tmp_path)!r})
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
        events = []
        jax.monitoring.register_event_listener(lambda event, **_: events.append(event))
        f = jax.jit(devplace.on("cpu")(jnp.linalg.inv))
        x = np.tile(2 * np.eye(3, dtype="f"), (9999, 1, 1))
        print("llvmlite" in sys.modules, "@devplace_lu_f32" in f.lower(x).as_text())
        print(np.asarray(f(x)).sum(), "devplace_lu" in jax.export.export(f)(x).mlir_module())
        print(any("cache_hits" in event for event in events))
    """
    assert python(program).split() == ["False", "True", "14998.5", "False", "False"]
    assert python(program).split() == ["False", "True", "14998.5", "False", "True"]
