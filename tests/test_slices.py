"""Heavy batches on a CPU run in slices, on all the cores."""

import re
import threading
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import threadpoolctl
from jax import lax
from support import SVD, assert_same, everywhere, normal, python, refused, total, unplaced

import devplace
from devplace._compat import lowering
from devplace._core import cores, costs, operations
from devplace._kernels import limits
from devplace._run import slices, workers
from devplace._split.tune import hazards

on_cpu = devplace.on("cpu")


@pytest.fixture(autouse=True)
def no_kernels(monkeypatch):
    """Then small matrices can stand for those that are too large for a kernel."""
    monkeypatch.setattr(limits, "FEWEST_FLOPS", float("inf"))


def lapack_batches(xla):
    """The batch sizes of the LAPACK calls that were compiled."""
    call = r"custom_call @lapack\w+\(.*: \(tensor<([\dx]+)x\d+x\d+xf"
    return {size for _, text in xla.modules for size in re.findall(call, text)}


@everywhere
@pytest.mark.quick_every(2)
def test_a_batch_and_its_derivative_are_sliced(run, xla):
    def gradient(on):
        return jax.grad(total(lambda x: jnp.tanh(on("cpu")(jnp.linalg.pinv)(jnp.tanh(x)))))

    x = normal(1201, 9, 64)
    got = run(gradient(devplace.on))(x)
    assert lapack_batches(xla) == {"38"} and xla.on_cpu(SVD) and xla.at_home()
    assert xla.where("dot_general.*tensor<38x")
    assert_same(got, jax.jit(gradient(unplaced))(devplace.transfer(x, "cpu")), 1e-3)


def spd(a):
    return a @ a.mT + jnp.eye(a.shape[-1])


def in_a_loop(a):
    scale = jnp.ones(a.shape[:1])[:, None, None]
    return lax.scan(lambda c, _: (jnp.linalg.inv(spd(c * scale)), c[:, 0]), a, length=2)


def carried_from_the_start(a):
    return lax.fori_loop(0, 2, lambda _, c: jnp.linalg.qr(c)[1] ** 2, a)


def in_a_branch(a):
    return lax.cond(a.sum() > -1e9, lambda: jnp.linalg.eigvalsh(spd(a)), lambda: a[:, 0])


def with_a_sum_between(a):
    s = jnp.linalg.svdvals(a)
    return jnp.linalg.eigvalsh(spd(a) * (s / s.mean(0))[:, :1, None])


def with_the_row_number(a):
    return jnp.linalg.svdvals(a * jnp.arange(len(a))[:, None, None]) + np.arange(len(a))[:, None]


PROGRAMS = {
    "solve": jax.grad(total(lambda a: jnp.linalg.solve(spd(a), a[:, :, :2]))),
    "cholesky and qr": lambda a: (jnp.linalg.cholesky(spd(a)), jnp.linalg.qr(a)[1] ** 2),
    "vmap on the last axis": lambda a: jax.vmap(jnp.linalg.svdvals, 2, 1)(a.transpose(1, 2, 0)),
    "two batch axes": lambda a: jnp.linalg.svdvals(jnp.stack([a, 2 * a])),
    "two batches": lambda a: (jnp.linalg.svdvals(a), jnp.linalg.svdvals(a[:20])),
    "a shared operand": lambda a: (
        jnp.linalg.svdvals(a @ a[0]) * jax.random.normal(jax.random.key(0))
    ),
    "in a loop": in_a_loop,
    "an argument that a loop carries": carried_from_the_start,
    "in a branch": in_a_branch,
    "with a sum between": with_a_sum_between,
    "with the row number": with_the_row_number,
}


@pytest.mark.parametrize("name", PROGRAMS)
@pytest.mark.quick_every(2)
def test_slices_give_the_whole_answer(name, xla, monkeypatch):
    monkeypatch.setattr(costs, "slices_of", lambda eqn, cost: 4 if is_batch(eqn) else 1)
    x = normal(37, 8, 8)
    got = devplace.jit(on_cpu(PROGRAMS[name]))(x)
    assert lapack_batches(xla) and lapack_batches(xla) <= {"10", "2x10", "5"}
    assert_same(got, jax.jit(PROGRAMS[name])(devplace.transfer(x, "cpu")), 1e-3)


def test_a_kernel_beside_slices_gets_its_whole_batch(xla, monkeypatch):
    monkeypatch.setattr(limits, "FEWEST_FLOPS", 0)

    def f(a):
        return jnp.linalg.eigvalsh(a), jnp.linalg.eigvalsh(a[:, :3, :3])

    x = normal(200, 48, 48)
    got = devplace.jit(on_cpu(f))(x)
    assert lapack_batches(xla) == {"7"} and xla.on_cpu("devplace_eigh_f32.*tensor<200x3x")
    assert_same(got, jax.jit(f)(devplace.transfer(x, "cpu")), 1e-3)


def is_batch(eqn):
    return eqn.primitive.name in operations.DECOMPOSITIONS and eqn.invars[0].aval.ndim > 2


def test_results_do_not_depend_on_the_number_of_cores(monkeypatch):
    monkeypatch.setattr(cores, "available", lambda: 128)
    x, found = normal(448, 32, 32), {}
    f = devplace.jit(on_cpu(lambda x: jnp.linalg.eigh(spd(x))))
    for threads in ("1", "3", ""):
        monkeypatch.setenv("DEVPLACE_THREADS", threads)
        found[f.plan(x).segments[0].threads] = [np.asarray(y).tobytes() for y in f(x)]
    assert list(found) == [1, 3, 32] and found[1] == found[3] == found[32]
    assert "(32 threads)" in str(f.plan(x))
    for bad in ("0", "two", "-1", "1.5"):
        monkeypatch.setenv("DEVPLACE_THREADS", bad)
        with refused("DEVPLACE_THREADS must be a positive whole number"):
            f(x)


def blas_threads():
    return {info["num_threads"] for info in threadpoolctl.threadpool_info()}


def test_slices_share_threads_while_blas_has_one(monkeypatch):
    monkeypatch.setattr(cores, "available", lambda: 2)
    monkeypatch.delenv("DEVPLACE_THREADS", raising=False)
    meeting, seen = threading.Barrier(2), []

    def watch(run):
        def watched(start):
            meeting.wait(60)
            seen.append(blas_threads())
            run(start)

        return watched

    f, x = devplace.jit(on_cpu(jnp.linalg.svdvals)), normal(448, 32, 32)
    f(x)
    monkeypatch.setattr(slices.InSlices, "watch", staticmethod(watch))
    with threadpoolctl.threadpool_limits(2):
        f(x)
        assert seen == [{1}] * 32 and blas_threads() == {2}
        monkeypatch.setattr(slices.InSlices, "watch", None)
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(f, [x] * 8))
        assert blas_threads() == {2}


def test_an_error_in_one_slice_reaches_the_caller_and_drops_the_rest():
    done = []

    def work(item):
        if item == 3:
            raise KeyError(item)
        done.append(item)

    with pytest.raises(KeyError):
        workers.for_each(work, range(10**5), 3)
    assert {0, 1, 2} <= set(done) and len(done) < 10**5 - 1


@pytest.mark.parametrize("shape", [(8, 8, 8), (1, 512, 512), (2, 1024, 1024)])
def test_small_work_and_a_few_large_matrices_stay_whole(shape):
    plan = devplace.jit(on_cpu(jnp.linalg.svdvals)).plan(jax.ShapeDtypeStruct(shape, "float32"))
    assert [segment.slices for segment in plan.segments] == [1]


def test_a_light_batch_is_left_to_jax_where_that_threads_it_well(xla):
    devplace.jit(on_cpu(jnp.linalg.svdvals))(normal(128, 32, 32))
    assert lapack_batches(xla) == {"128" if lowering.THREADS_BATCHES_WELL else "8"}


def test_float64_is_sliced_too(xla):
    with jax.enable_x64(True):
        x = jnp.asarray(np.random.default_rng(0).normal(size=(448, 32, 32)))
        got = devplace.jit(on_cpu(jnp.linalg.svdvals))(x)
    np.testing.assert_allclose(got, np.linalg.svdvals(np.asarray(x)), rtol=1e-9, atol=1e-12)
    assert lapack_batches(xla) == {"14"}


@pytest.mark.slow
def test_many_batches_at_once_never_deadlock():
    """Before JAX 0.11.1, each of these calls holds a thread of XLA's pool while it waits."""
    assert (
        python("""
        import jax, jax.numpy as jnp, devplace
        from concurrent.futures import ThreadPoolExecutor
        devplace.testing.simulate_accelerator(like="cuda")
        region = devplace.on("cpu")(lambda xs: [jnp.linalg.eigh(x + 1) for x in xs])
        for shape in ((8, 32, 64, 64), (8, 6, 24, 24), (1, 6, 24, 24)):
            xs = list(jax.random.normal(jax.random.key(0), shape))
            for f in (devplace.jit(region), jax.jit(region)):
                with ThreadPoolExecutor(4) as pool:
                    calls = 4 if shape[1] > 6 else 100
                    list(pool.map(lambda _: jax.block_until_ready(f(xs)), range(calls)))
        print("ended")
    """)
        == "ended\n"
    )


def test_batches_that_could_wait_at_once_are_counted_and_those_in_turn_are_not():
    def waiting(f):
        (segment,) = devplace.jit(devplace.on("cpu")(f)).plan(np.ones((2, 64, 64))).segments
        return hazards.pooled_calls(segment)

    factor = lambda a: jax.lax.linalg.cholesky(a, symmetrize_input=False)  # noqa: E731
    assert waiting(lambda a: factor(factor(a))) == 1
    assert waiting(lambda a: factor(a) + factor(-a)) == 2
