"""Batches that stay with LAPACK never deadlock XLA's pool of threads."""

import jax
import numpy as np
import pytest
from support import python

import devplace
from devplace._split.tune import hazards


@pytest.mark.slow
def test_many_batches_at_once_never_deadlock():
    """Before JAX 0.11.1, each of these calls holds a thread of XLA's pool while it waits."""
    assert (
        python("""
        import jax, jax.numpy as jnp, devplace
        from concurrent.futures import ThreadPoolExecutor
        from devplace._kernels import limits
        limits.FEWEST_FLOPS = float("inf")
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
        (segment,) = devplace.jit(devplace.on("cpu")(f)).plan(np.ones((2, 256, 256))).segments
        return hazards.pooled_calls(segment)

    factor = lambda a: jax.lax.linalg.cholesky(a, symmetrize_input=False)  # noqa: E731
    assert waiting(lambda a: factor(factor(a))) == 1
    assert waiting(lambda a: factor(a) + factor(-a)) == 2
