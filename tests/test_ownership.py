"""No result shares a buffer with an argument, a constant or another result, however it is run.

`DEVPLACE_SEEDS=50` tries that many programs under each runner.
"""

import os
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support import assert_same, unplaced

import devplace
from devplace._compat.arrays import sharding_on
from devplace._core import tables

SIZE = 8192  # A closed-over array of this size is a table.
TABLE = np.arange(SIZE, dtype=np.float32)

STEPS = {
    "as it is": lambda on, x, y: x,
    "computed": lambda on, x, y: x + y,
    "table": lambda on, x, y: TABLE,
    "from the table": lambda on, x, y: jnp.cumsum(TABLE),
    "view": lambda on, x, y: x.reshape(2, -1).reshape(-1),
    "region": lambda on, x, y: on("cpu")(lambda x: x)(x),
    "no trips": lambda on, x, y: lax.while_loop(lambda x: x[0] > 1e9, on("cpu")(jnp.negative), x),
    "branch": lambda on, x, y: lax.cond(y[0] < 1e9, lambda: x, lambda: on("cpu")(jnp.abs)(y)),
    "nojit": lambda on, x, y: x if on is unplaced else devplace.nojit(lambda x: x)(x),
    "transfer": lambda on, x, y: x if on is unplaced else devplace.transfer(x, "cpu"),
    "kernel": lambda on, x, y: on("cpu")(jnp.linalg.det)(
        jnp.eye(8) + jnp.cos(x)[:, None, None] / 16
    ),
}


def in_a_block(f, **only):
    def call(*args):
        with devplace.on("cpu", **only):
            return f(*args)

    return call


def ahead(f):
    compiled = []

    def call(*args):
        compiled.append(compiled[0] if compiled else f.lower(*args).compile())
        return compiled[0](*args)

    return call


def placed(f):
    """A call after `place`, whose results may be the arguments themselves."""
    return lambda *args: f(*f.place(*args))


def from_the_cpu(f, **options):
    on_cpu = sharding_on(jax.devices("cpu")[0])
    return devplace.jit(f, in_shardings=(None, None, on_cpu), **options)


TIGHT = {"max_bytes": 5.1 * TABLE.nbytes}
"""Less than the arguments and the results together."""

RUNNERS = {
    "devplace.jit": devplace.jit,
    "orchestrate": lambda f, **kw: devplace.orchestrate(jax.jit(f, **kw)),
    "jax.jit in a block": lambda f, **kw: in_a_block(jax.jit(f, **kw)),
    "devplace.jit in a block": lambda f, **kw: in_a_block(devplace.jit(f, **kw)),
    "decorated": lambda f, **kw: devplace.on("cpu")(jax.jit(f, **kw)),
    "only": lambda f, **kw: in_a_block(jax.jit(f, **kw), only="sin"),
    "max_bytes": lambda f, **kw: devplace.jit(f, **TIGHT, **kw),
    "max_bytes ahead": lambda f, **kw: ahead(devplace.jit(f, **TIGHT, **kw)),
    "max_bytes placed": lambda f, **kw: placed(devplace.jit(f, **TIGHT, **kw)),
    "max_bytes in_shardings": lambda f, **kw: from_the_cpu(f, **TIGHT, **kw),
    "orchestrate max_bytes": lambda f, **kw: devplace.orchestrate(jax.jit(f, **kw), **TIGHT),
}


def random_program(rng):
    steps = [(rng.choice([*STEPS]), rng.randrange(n), rng.randrange(n)) for n in range(3, 7)]

    def program(on, *args):
        values = list(args)
        for name, i, j in steps:
            values.append(STEPS[name](on, values[i], values[j]))
        return [*values, on("cpu")(jnp.sin)(args[0])]

    return steps, program


def argument(kind, value):
    if kind != "numpy":
        return jax.device_put(jnp.full(SIZE, value, jnp.float32), kind) + 0
    x = tables.empty((SIZE,), np.dtype("float32"))  # A CPU device can use this memory as it is.
    x[...] = value
    return x


overwrite = jax.jit(lambda x: x - 1, donate_argnums=0)


@pytest.mark.filterwarnings("ignore:Some donated buffers")
@pytest.mark.parametrize("seed", range(int(os.environ.get("DEVPLACE_SEEDS", "2"))))
@pytest.mark.parametrize("runner", RUNNERS)
@pytest.mark.quick_every(2)
def test_spoiling_one_array_leaves_all_others_intact(runner, seed, cpu):
    rng = random.Random(f"{runner} {seed}")
    steps, program = random_program(rng)
    kinds = ["numpy", rng.choice([None, cpu]), rng.choice([None, "numpy"])]
    donated = rng.choice([(), (1,)])
    f = RUNNERS[runner](lambda *args: program(devplace.on, *args), donate_argnums=donated)
    plain = jax.jit(lambda *args: program(unplaced, *args))
    want = jax.device_get(plain(*(argument("numpy", i) for i in range(3))))
    print(steps, kinds, donated)

    for _ in range(2):  # The second call would show that a constant of the plan was spoiled.
        args = [argument(kind, i) for i, kind in enumerate(kinds)]
        results = jax.block_until_ready(f(*args))
        pairs = [(x, want[i]) for i, x in enumerate(args) if i not in donated]
        pairs += zip(results, want, strict=True)
        rng.shuffle(pairs)
        while pairs:
            # Reading an array itself would cache its value, and keep it from being donated.
            for x, value in pairs:
                assert_same(np.asarray(x + 0), value)
            x, _ = pairs.pop()
            if isinstance(x, np.ndarray):
                x += 100
            elif rng.random() < 0.5:
                x.delete()
            else:
                overwrite(x).block_until_ready()


def test_a_donated_argument_that_comes_back_unchanged_survives_a_block():
    step = in_a_block(jax.jit(lambda s: (s[0], s[1] + s[0]), donate_argnums=0))
    assert_same(step(step((jnp.ones(4), jnp.zeros(4)))), (jnp.ones(4), 2 * jnp.ones(4)))


def test_an_eager_transfer_does_not_share_a_batch_that_is_filled_again():
    batch = argument("numpy", 1)
    moved = devplace.transfer(batch, "cpu").block_until_ready()
    batch += 1
    assert_same(moved, np.ones(SIZE, np.float32))
