"""Heavy batches of small matrices in a CPU region run on vector kernels."""

import json
import re
import struct

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support import RUNNERS, assert_same, by_lapack, everywhere, normal, python, total, unplaced

import devplace
from devplace._kernels import handler, limits, linking

on_cpu = devplace.on("cpu")
COUNT = 211
"""A prime, so that the last block is not full."""


pytestmark = pytest.mark.usefixtures("light_batches_too")


def calls(xla):
    """The kernels and LAPACK routines that were compiled, such as "svd_f32" and "sgesdd"."""
    pattern = r"custom_call @(?:devplace_(\w+)_[0-9a-f]{16}|lapack_([a-z]+))"
    return sorted("".join(m) for _, text in xla.modules for m in re.findall(pattern, text))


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
    assert kernels(svd, 64, 128, 128) == kernels(svd, 64, 3, 10**5) == ["svd"]
    assert kernels(on_cpu(jnp.linalg.svd), 64, 3, 500) == []  # Its full V is large.
    chosen = lax.linalg.EigImplementation.LAPACK
    assert kernels(on_cpu(lax.linalg.eig), 4096, 8, 8) == ["eig"]
    assert kernels(on_cpu(lambda a: lax.linalg.eig(a, implementation=chosen)), 4096, 8, 8) == []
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
    names = ["svd", "eigh", "eig", "qr", "cholesky", "inv"]
    devplace.jit(on_cpu(lambda a: [getattr(jnp.linalg, f)(a) for f in names]))(normal(64, 5, 5))
    machines = [
        struct.unpack_from("<H", linking.machine_code(t, "aarch64-linux-gnu"), 18) for t in texts
    ]
    assert machines == [(183,)] * 6  # ELF's number for AArch64.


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
