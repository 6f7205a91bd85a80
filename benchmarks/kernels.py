"""Vector kernels against LAPACK. `python benchmarks/kernels.py [WORD ...]` picks rows.

`python benchmarks/kernels.py limits` instead times both ways on either side of the limits in
`devplace/_kernels/limits.py`, and `rate` gives the share of one core's peak that the SVD reaches.
"""

import ctypes
import functools
import os
import subprocess
import sys
from unittest import mock

import common
import jax
import jax.numpy as jnp
import numpy as np
import threadpoolctl
from common import Race, assert_close, case, on_cpu, run

import devplace
from devplace._cli import demo
from devplace._kernels import code, decompositions, limits
from devplace._report.timing import interleaved

REST = 0.12
"""Seconds before each turn. The peer's BLAS threads spin for that long, on a core that we need."""

OPERATIONS = {
    "svd": functools.partial(jnp.linalg.svd, full_matrices=False),
    "solve": lambda a: jnp.linalg.solve(a, a[..., :1] + 1),
    "lu": jax.lax.linalg.lu,
    "triangular_solve": lambda a: jax.lax.linalg.triangular_solve(a, a, left_side=True),
    "matmul": lambda a: a @ a.mT,
}


def data(name, shape, dtype):
    rng = np.random.default_rng(0)
    x = rng.normal(size=shape)
    if np.dtype(dtype).kind == "c":
        x = x + 1j * rng.normal(size=shape)
    if name in ("cholesky", "inv", "solve", "triangular_solve"):
        x = x @ x.conj().swapaxes(1, 2) + np.eye(shape[1])
    return x.astype(dtype)


def in_its_precision(dtype, f, x):
    def call():
        with jax.enable_x64(np.finfo(dtype).bits == 64):
            return f(x)

    return call


def batch(name, shape, dtype="float32", peer=None, rest=REST):
    """Both sides start and end on the CPU."""
    operation = OPERATIONS.get(name) or getattr(jnp.linalg, name)
    x = in_its_precision(dtype, lambda x: devplace.transfer(x, "cpu"), data(name, shape, dtype))()
    ours, theirs = (
        in_its_precision(dtype, f, x)
        for f in (devplace.jit(on_cpu(operation)), jax.jit(peer or operation))
    )
    # Signs, and the vectors of values that are close, depend on rounding.
    part = {"svd": 1, "eigh": 0, "qr": 1}.get(name, 0)
    got, want = (np.sort(np.abs(jax.tree.leaves(f())[part]), -1) for f in (ours, theirs))
    assert_close(np.median(got, 0), np.median(want, 0), 1e-3)
    return Race(ours, theirs, differ=True, rounds=15, rest=rest)


def cofactors(a):
    """The inverse of a 3 x 3 matrix, as an expert would write it."""
    rows = [[a[:, i, j] for j in range(3)] for i in range(3)]

    def minor(i, j):
        above, below, left, right = rows[i - 2], rows[i - 1], j - 2, j - 1
        return above[left] * below[right] - above[right] * below[left]

    scale = 1 / sum(rows[0][j] * minor(0, j) for j in range(3))
    entries = [minor(j, i) * scale for i in range(3) for j in range(3)]
    return jnp.stack(entries, -1).reshape(a.shape)


def gradient(rows=demo.SHAPE[0], dtype="float32", jit=devplace.jit):
    """Ours starts and ends on the accelerator, and the peer on the CPU."""
    x = in_its_precision(dtype, jnp.asarray, data("pinv", (rows, *demo.SHAPE[1:]), dtype))()
    x_on_cpu = in_its_precision(dtype, lambda x: devplace.transfer(x, "cpu"), x)()
    ours = in_its_precision(dtype, jit(demo.gradient(on_cpu(jnp.linalg.pinv))), x)
    peer = in_its_precision(dtype, jax.jit(demo.gradient(jnp.linalg.pinv)), x_on_cpu)
    return Race(ours, peer, rounds=15, rest=REST)


FIRST_CALL = """
import sys, time, common, jax, jax.numpy as jnp, devplace
from devplace._cli import demo
common.start()
x = common.normal(*demo.SHAPE)
if sys.argv[1] == "ours":
    f = devplace.jit(demo.gradient(common.on_cpu(jnp.linalg.pinv)))
else:
    f, x = jax.jit(demo.gradient(jnp.linalg.pinv)), devplace.transfer(x, "cpu")
x.block_until_ready()
start = time.perf_counter()
f(x).block_until_ready()
print(time.perf_counter() - start)
"""


def first_call():
    """In new processes, since one keeps the kernels that it has compiled, and LLVM loaded."""
    paths = os.pathsep.join(sys.path)

    def seconds(who):
        command = [sys.executable, "-c", FIRST_CALL, who]
        return float(subprocess.check_output(command, env=os.environ | {"PYTHONPATH": paths}))

    times = np.array([[seconds("ours"), seconds("peer")] for _ in range(7)])
    ours, peer = np.median(times, 0)
    ratio = np.median(times[:, 0] / times[:, 1])
    print(f"The demo's first call: {ours:.2f} s against {peer:.2f} s, ratio {ratio:.2f} (1.6).")
    return ratio > 1.6


def at_the_limits(names):
    """A kernel's time over that of what devplace would do without one, by the size of matrix."""

    def ratio(name, shape, dtype):
        operation, ways = OPERATIONS.get(name) or getattr(jnp.linalg, name), {}
        with jax.enable_x64(np.finfo(dtype).bits == 64):
            x = devplace.transfer(data(name, shape, dtype), "cpu")
            for way, choice in (("kernel", limits.fits_a_kernel), ("lapack", lambda eqn: False)):
                with mock.patch.object(limits, "is_worth_a_kernel", choice):
                    jax.clear_caches()
                    compiled = devplace.jit(on_cpu(operation)).lower(x).compile()
                    ways[way] = functools.partial(compiled, x)
                    ways[way]()
            times = interleaved(ways, 0.1, 3, rest=REST / 4)
        return f"{times['kernel'].median / times['lapack'].median:.2f}"

    sides, table = [16, 32, 48], []
    for name in names or decompositions.LONGEST_SIDE:
        for dtype in ("float32", "float64", "complex64", "complex128"):
            ratios = [ratio(name, (max(2**18 // n**2, 256), n, n), dtype) for n in sides]
            table.append([name, dtype, *ratios])
    common.report(["operation", "type", *map(str, sides)], table, range(2, 8))


def rate():
    """The SVD's floating-point operations a second on one core, against a large product's."""
    os.environ["DEVPLACE_THREADS"] = "1"
    counted, write = ctypes.c_int64(), code.value

    def counting(instruction):
        if instruction.startswith(("fadd", "fsub", "fmul", "fdiv")) or "@llvm.sqrt" in instruction:
            counter = f"ptr inttoptr (i64 {ctypes.addressof(counted)} to ptr)"
            write(f"atomicrmw add {counter}, i64 {code.current().lanes} monotonic")
        return write(instruction)

    table, big = [], np.ones((2048, 2048), np.float32)
    for shape in [(4096, 7, 64), (8192, 8, 8), (65536, 3, 3)]:
        x, counted.value = devplace.transfer(data("svd", shape, "float32"), "cpu"), 0
        with mock.patch.object(code, "value", counting):
            jax.block_until_ready(devplace.jit(on_cpu(OPERATIONS["svd"]))(x))
        jax.clear_caches()
        calls = {"svd": case(devplace.jit(on_cpu(OPERATIONS["svd"])), x), "blas": lambda: big @ big}
        with threadpoolctl.threadpool_limits(1):
            times = interleaved(calls, 1.0, 7)
        svd, blas = counted.value / times["svd"].median, 2 * 2048**3 / times["blas"].median
        table.append([str(shape), f"{svd / 1e9:.1f}", f"{blas / 1e9:.1f}", f"{svd / blas:.0%}"])
    common.report(["svd of", "GFLOP/s", "a large product's", "share"], table, range(1, 4))


CPU = "one jit on the CPU"
MAIN = [
    ("svd", (4096, 7, 64), 0.2),
    ("svd", (65536, 3, 3), 0.1),
    ("eigh", (65536, 3, 3), 0.1),
    ("svd", (8192, 8, 8), 0.2),
    ("eigh", (8192, 8, 8), 0.2),
    ("inv", (65536, 3, 3), 0.25),
    ("solve", (16384, 8, 8), 0.5),
    ("cholesky", (16384, 8, 8), 0.5),
    ("qr", (16384, 8, 8), 0.5),
]


def row(label, name, shape, limit=None, dtype="float32"):
    return (
        f"{label}: {name}, {'x'.join(map(str, shape))}",
        CPU,
        limit,
        case(batch, name, shape, dtype),
    )


ROWS = [
    ("float32: the demo's gradient", CPU, 0.25, gradient),
    ("float32: the same under jax.jit", CPU, None, case(gradient, jit=jax.jit)),
    *(row("float32", *main) for main in MAIN),
    (
        "float32: inv, 10000x3x3",
        "cofactors",
        3,
        case(batch, "inv", (10000, 3, 3), peer=cofactors, rest=0),
    ),
    ("float64: the demo's gradient", CPU, None, case(gradient, dtype="float64")),
    *(row("float64", name, shape, dtype="float64") for name, shape, _ in MAIN),
    ("tenfold: the demo's gradient", CPU, None, case(gradient, 10 * demo.SHAPE[0])),
    *(row("tenfold", name, (10 * shape[0], *shape[1:])) for name, shape, _ in MAIN),
    *(
        row("products", "matmul", shape, 1.1)
        for shape in [(400000, 3, 3), (20000, 8, 8), (4096, 7, 64)]
    ),
]

if __name__ == "__main__":
    words = sys.argv[1:]
    if words[:1] in (["limits"], ["rate"]):
        common.start()
        sys.exit(at_the_limits(words[1:]) if words[0] == "limits" else rate())
    missed = run(ROWS)
    sys.exit(missed + (first_call() if not words or "first" in words else 0))
