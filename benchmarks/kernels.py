"""Vector kernels against one `jax.jit` on the CPU, with all of its threads.

python benchmarks/kernels.py                  The main table, in float32 and float64
python benchmarks/kernels.py WORD ...         The rows whose names hold a word, such as
                                              "float32: eig", Kalman, or one of the other
                                              tables: "no kernel", small, tenfold, products
python benchmarks/kernels.py first [WORD ...] First calls of the main table, in new processes
python benchmarks/kernels.py limits [OP ...]  Both sides of each limit; "batch" for the least
python benchmarks/kernels.py rate             The share of one core's peak that the SVD reaches
"""

import contextlib
import ctypes
import functools
import os
import subprocess
import sys
from typing import NamedTuple
from unittest import mock

import common
import jax
import jax.numpy as jnp
import jax.scipy.linalg as jsl
import numpy as np
import threadpoolctl
from common import Race, assert_close, case, on_cpu, run
from jax import lax

import devplace
from devplace._cli import demo
from devplace._kernels import code, decompositions, limits
from devplace._report.stopwatch import interleaved, ratio, seconds

REST = 0.12
"""Seconds before each turn. The peer's BLAS threads spin for that long, on a core that we need."""

MOST_FIRST = 1.5
"""The seconds by which a first call may be longer than the peer's."""


def kalman(f, h, ys):
    """The log likelihood of a series under a linear model."""

    def step(state, y):
        x, p = f @ state[0], f @ state[1] @ f.T + 0.1 * jnp.eye(len(f))
        s = h @ p @ h.T + jnp.eye(len(h))
        root, r = jnp.linalg.cholesky(s), y - h @ x
        gain, z = jsl.cho_solve((root, True), h @ p).T, jsl.solve_triangular(root, r, lower=True)
        return (x + gain @ r, p - gain @ s @ gain.T), -z @ z / 2 - jnp.log(jnp.diag(root)).sum()

    return lax.scan(step, (jnp.zeros(len(f)), jnp.eye(len(f))), ys)[1].sum()


def shared_gradient(f, h, ys):
    return jax.grad(lambda f: jax.vmap(kalman, (None, 0, 0))(f, h, ys).sum())(f[0])


OPERATIONS = {
    "svd": functools.partial(jnp.linalg.svd, full_matrices=False),
    "solve": lambda a: jnp.linalg.solve(a, a[..., :1] + 1),
    "lu": lax.linalg.lu,
    "schur": lax.linalg.schur,
    "hessenberg": lax.linalg.hessenberg,
    "householder_product": lambda a: lax.linalg.householder_product(a / a.shape[1], a[:, 0] / 9),
    "triangular_solve": lambda a: lax.linalg.triangular_solve(a, a, left_side=True),
    "matmul": lambda a: a @ a.mT,
    "sqrtm": jax.vmap(jsl.sqrtm),
    "expm": jsl.expm,
    "Kalman filters": jax.vmap(kalman),
    "Kalman filters' gradient": jax.vmap(jax.grad(kalman)),
    "Kalman filters' shared gradient": shared_gradient,
}
DEMO = "the demo's gradient"


def data(name, shape, dtype):
    """An operation's arguments. A filter's shape is its batch and its steps."""
    rng = np.random.default_rng(0)

    def draw(*shape):
        x = rng.normal(size=shape)
        return x + 1j * rng.normal(size=shape) if np.dtype(dtype).kind == "c" else x

    if name.startswith("Kalman"):
        arrays = draw(shape[0], 6, 6) / 6, draw(shape[0], 3, 6), draw(*shape, 3)
        return [x.astype(dtype) for x in arrays]
    x = draw(*shape)
    if name in ("cholesky", "inv", "solve", "triangular_solve"):
        x = x @ x.conj().swapaxes(1, 2) + np.eye(shape[1])
    return [(x / 8 + np.eye(shape[1]) if name == "sqrtm" else x).astype(dtype)]


class Work(NamedTuple):
    name: str
    shape: tuple[int, ...]
    most: float | None = None
    """The ratio that it must not exceed."""
    dtype: str = "float32"

    def __str__(self):
        return f"{self.name}, {'x'.join(map(str, self.shape))}" + " complex" * ("x" in self.dtype)

    def doubled(self):
        return self._replace(most=None, dtype=np.result_type(self.dtype, np.float64).name)

    def calls(self, jit=devplace.jit, peer=None):
        """Ours and the peer. Both start and end on the CPU, but for our demo."""
        precision = functools.partial(jax.enable_x64, np.finfo(self.dtype).bits == 64)

        def call(f, args):
            with precision():
                return f(*args)

        with precision():
            given = data(self.name, self.shape, self.dtype)
            theirs = mine = jax.block_until_ready(devplace.transfer(given, "cpu"))
            if self.name == DEMO:
                placed, plain = map(demo.gradient, (on_cpu(jnp.linalg.pinv), jnp.linalg.pinv))
                mine = jax.block_until_ready([*map(jnp.asarray, given)])
            else:
                plain = OPERATIONS.get(self.name) or getattr(jnp.linalg, self.name)
                placed = on_cpu(plain)
        return case(call, jit(placed), mine), case(call, jax.jit(peer or plain), theirs)

    def race(self, rest=REST, **options):
        ours, theirs = self.calls(**options)
        # Signs, the order of eig's values, and the vectors of close values depend on rounding.
        part = {"svd": 1, "qr": 1}.get(self.name, 0)
        got, want = (np.asarray(jax.tree.leaves(f())[part]) for f in (ours, theirs))
        if self.name in ("eig", "eigvals", "qr"):
            got, want = np.sort(abs(got), -1), np.sort(abs(want), -1)
        assert_close(got, want, 1e-2)
        return Race(ours, theirs, differ=True, rounds=7, rest=rest, seconds=0.5)


def cofactors(a):
    """The inverse of a 3 x 3 matrix, as an expert would write it."""
    rows = [[a[:, i, j] for j in range(3)] for i in range(3)]

    def minor(i, j):
        above, below, left, right = rows[i - 2], rows[i - 1], j - 2, j - 1
        return above[left] * below[right] - above[right] * below[left]

    scale = 1 / sum(rows[0][j] * minor(0, j) for j in range(3))
    entries = [minor(j, i) * scale for i in range(3) for j in range(3)]
    return jnp.stack(entries, -1).reshape(a.shape)


MAIN = [
    *(
        Work(name, shape, most)
        for shape, most in [((1024, 32, 32), 0.25), ((256, 64, 64), 0.35), ((64, 128, 128), 0.6)]
        for name in ("svd", "eigh")
    ),
    Work("svd", (512, 16, 512), 0.35),
    Work("svd", (512, 2000, 3), 0.35),
    Work("eig", (8192, 4, 4), 0.12),
    Work("eig", (2048, 8, 8), 0.12),
    Work("eig", (256, 32, 32), 0.25),
    Work("eig", (256, 32, 32), 0.25, "complex64"),
    Work("sqrtm", (2048, 6, 6), 0.4),
    Work("expm", (4096, 4, 4), 0.4, "complex64"),
    Work("cholesky", (2048, 48, 48), 0.6),
    Work("solve", (2048, 48, 48), 0.6),
    Work("Kalman filters", (2048, 50), 0.1),
    Work("Kalman filters' gradient", (2048, 50), 0.2),
    Work("Kalman filters' shared gradient", (2048, 50), 0.2),
    Work("Kalman filters", (128, 500), 0.2),
    Work(DEMO, demo.SHAPE, 0.15),
]
SMALL = [
    Work("svd", (4096, 7, 64), 0.2),
    *(Work(name, (65536, 3, 3), 0.1) for name in ("svd", "eigh")),
    *(Work(name, (8192, 8, 8), 0.2) for name in ("svd", "eigh")),
    Work("inv", (65536, 3, 3), 0.25),
    *(Work(name, (16384, 8, 8), 0.5) for name in ("solve", "cholesky", "qr")),
]
NO_KERNEL = [
    Work("svd", (8, 256, 256), 1.05),
    Work("eigh", (64, 160, 160), 1.05),
    Work("eigh", (48, 48, 48), 1.05),
    Work("eigvals", (48, 32, 32), 1.05),
    Work("cholesky", (256, 160, 160), 1.05),
    Work("inv", (64, 160, 160), 1.05),
]
"""Batches that are too large or too few for a kernel. They must lose nothing."""


def row(table, work, peer_name="one jit on the CPU", **options):
    return f"{table}: {work}", peer_name, work.most, case(work.race, **options)


def tenfold(work):
    return work._replace(shape=(10 * work.shape[0], *work.shape[1:]), most=None)


ROWS = [
    *(row("float32", work) for work in MAIN),
    *(row("float64", work.doubled()) for work in MAIN),
    *(row("no kernel", work) for work in NO_KERNEL),
    *(row("small", work) for work in SMALL),
    row("small, under jax.jit", Work(DEMO, demo.SHAPE), jit=jax.jit),
    row("small", Work("inv", (10000, 3, 3), 3), "cofactors", peer=cofactors, rest=0),
    *(row("small, float64 too", work.doubled()) for work in SMALL),
    *(row("tenfold", tenfold(work)) for work in (MAIN[-1], *SMALL)),
    *(
        row("products", Work("matmul", shape, 1.1))
        for shape in [(400000, 3, 3), (20000, 8, 8), (4096, 7, 64)]
    ),
]


def first_calls(words):
    """Each in a new process, since one keeps the kernels that it has compiled, and LLVM loaded."""
    env, table, missed = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}, [], 0
    for number, work in enumerate(MAIN):
        if not words or any(word in str(work) for word in words):
            command = [sys.executable, __file__, "child", str(number)]
            ours, peer = map(float, subprocess.check_output(command, env=env).split())
            missed += (is_late := ours - peer > MOST_FIRST)
            cells = (f"{x:.2f} s" for x in (ours, peer, ours - peer))
            table.append([str(work), *cells, f"{MOST_FIRST} s" + " MISSED" * is_late])
    common.report(["first call", "devplace", "jax.jit", "more", "at most"], table, range(1, 5))
    return missed


def one_first_call(words):
    """Ours goes first, so that it is the peer that gains from whatever the two share."""
    jax.jit(jnp.sin)(devplace.transfer(np.ones(3, "f"), "cpu")).block_until_ready()
    print(*map(seconds, MAIN[int(words[0])].calls()))


def at_the_limits(names):
    """For the last size that gets a kernel and the first that does not, the time over the peer's.

    "forced" is what a kernel would take beyond the limit.
    """

    def measured(work, is_forced=False):
        with contextlib.ExitStack() as stack:
            for change in anything if is_forced else ():
                stack.enter_context(mock.patch.object(*change))
            jax.clear_caches()
            calls = dict(enumerate(work.calls()))
            jax.block_until_ready([call() for call in calls.values()])
        return f"{ratio(*interleaved(calls, 0.05, 3, rest=REST / 2).values()).median:.2f}"

    anything = [(limits, "FEWEST_ROWS", 16), (limits, "FEWEST_FLOPS", 0)]
    anything += [(decompositions, "is_small", lambda eqn: True), (limits, "_MOST_REUSE", 99)]
    pairs = [
        (
            name,
            *(Work(name, (max(2**19 // side**2, 64), n, n), None, dtype) for n in (side, side + 1)),
        )
        for name, sides in decompositions.LONGEST_SIDE.items()
        for dtype, side in zip(("float32", "float64", "complex128"), sides, strict=True)
        if name != "tridiagonal_solve"
    ]
    rows, thin = limits.FEWEST_ROWS, decompositions.THIN_SIDE
    pairs += [
        ("thin", *(Work("svd", (rows, 1024, n)) for n in (thin, thin + 1))),
        ("matmul", *(Work("matmul", (2048, n, n)) for n in (18, 19))),
        ("batch", *(Work("svd", (n, 32, 32)) for n in (rows, rows - 1))),
        ("batch", *(Work("eigh", (n, 2, 2)) for n in (119, 118))),
        ("batch", *(Work("inv", (n, 5, 5)) for n in (1861, 1860))),
        ("batch", *(Work("Kalman filters", (n, 500)) for n in (rows, rows - 1))),
    ]
    table = [
        [
            *(f"{inside}, {inside.dtype}", measured(inside), "x".join(map(str, beyond.shape))),
            *(measured(beyond), measured(beyond, is_forced=True)),
        ]
        for name, inside, beyond in pairs
        if not names or name in names
    ]
    common.report(["with a kernel", "ratio", "without", "ratio", "forced"], table, range(1, 5))


def rate(_):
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
        x, counted.value = devplace.transfer(data("svd", shape, "float32")[0], "cpu"), 0
        with mock.patch.object(code, "value", counting):
            jax.block_until_ready(devplace.jit(on_cpu(OPERATIONS["svd"]))(x))
        jax.clear_caches()
        calls = {"svd": case(devplace.jit(on_cpu(OPERATIONS["svd"])), x), "blas": lambda: big @ big}
        with threadpoolctl.threadpool_limits(1):
            times = interleaved(calls, 1.0, 7)
        svd, blas = counted.value / times["svd"].median, 2 * 2048**3 / times["blas"].median
        table.append([str(shape), f"{svd / 1e9:.1f}", f"{blas / 1e9:.1f}", f"{svd / blas:.0%}"])
    common.report(["svd of", "GFLOP/s", "a large product's", "share"], table, range(1, 4))


COMMANDS = {"first": first_calls, "child": one_first_call, "limits": at_the_limits, "rate": rate}

if __name__ == "__main__":
    sys.argv[1:] = sys.argv[1:] or ["float32:", "float64:"]
    if command := COMMANDS.get(sys.argv[1]):
        common.start()
        sys.exit(command(sys.argv[2:]))
    sys.exit(run(ROWS))
