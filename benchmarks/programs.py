"""Whole programs beside their best hand-written versions. The NUTS rows need numpyro."""

import functools
import sys

import jax
import jax.numpy as jnp
import numpy as np
from common import Race, normal, on_cpu, run

import devplace


def shampoo():
    """One step with inverse fourth roots on the CPU, where the statistics also live."""
    params = [normal(64, 128) / 8, normal(128, 64) / 11, normal(64, 10) / 8]
    x, y = normal(256, 64), normal(256, 10)
    sums = devplace.transfer(
        [tuple(np.eye(n, dtype=np.float32) for n in w.shape) for w in params], "cpu"
    )

    def gradients(params, x, y):
        return jax.grad(
            lambda ws: ((functools.reduce(lambda h, w: jnp.tanh(h @ w), ws, x) - y) ** 2).mean()
        )(params)

    def root(matrix):
        values, vectors = jnp.linalg.eigh(matrix)
        return (vectors * values**-0.25) @ vectors.T

    def precondition(sums, grads):
        sums = [(a + g @ g.T, b + g.T @ g) for (a, b), g in zip(sums, grads, strict=True)]
        return sums, jax.tree.map(root, sums)

    def update(params, grads, roots):
        return [w - 0.1 * a @ g @ b for w, g, (a, b) in zip(params, grads, roots, strict=True)]

    @devplace.jit
    def ours(params, sums, x, y):
        grads = gradients(params, x, y)
        sums, roots = on_cpu(precondition)(sums, grads)
        return update(params, grads, roots), devplace.transfer(sums, "cpu")

    first, second, third = map(jax.jit, (gradients, precondition, update))

    def by_hand():
        # Going through NumPy is faster than `device_put`.
        grads = first(params, x, y)
        new_sums, roots = second(sums, jax.device_get(grads))
        return third(params, grads, jax.device_get(roots)), new_sums

    return Race(lambda: ours(params, sums, x, y), by_hand)


def nuts(style):
    """A Gaussian process of 40 points. By hand: a NumPy callback, with a derivative at home."""
    import numpyro
    import numpyro.distributions as dist
    from numpyro.infer.hmc import hmc
    from numpyro.infer.util import initialize_model

    times = np.linspace(0, 4, 40, dtype=np.float32)

    @jax.custom_jvp
    def by_callback(a):
        return jax.pure_callback(np.linalg.cholesky, a, a)

    @by_callback.defjvp
    def _(primals, tangents):
        root = by_callback(*primals)
        solve = functools.partial(jax.scipy.linalg.solve_triangular, root, lower=True)
        inner = solve(solve(*tangents).T)
        return root, root @ (jnp.tril(inner) - jnp.diag(jnp.diag(inner)) / 2)

    def sampler(cholesky, jit):
        def model():
            length = numpyro.sample("length", dist.LogNormal())
            covariance = jnp.exp(-(((times[:, None] - times) / length) ** 2)) + 0.1 * jnp.eye(40)
            numpyro.sample(
                "y",
                dist.MultivariateNormal(0.0, scale_tril=cholesky(covariance)),
                obs=np.sin(times),
            )

        start, potential, *_ = initialize_model(jax.random.key(0), model)
        init, step = hmc(potential, algo="NUTS")
        state = init(
            start.z,
            0,
            step_size=0.1,
            adapt_step_size=False,
            max_tree_depth=3,
            rng_key=jax.random.key(1),
        )
        chain = jit(lambda state: jax.lax.fori_loop(0, 20, lambda _, s: step(s), state).z)
        return lambda: chain(state)

    return Race(sampler(style(jnp.linalg.cholesky), jax.jit), sampler(by_callback, jax.jit), 2e-2)


def eager(size):
    def block(x):
        return jnp.tanh(jnp.linalg.eigvalsh(x @ x.T) + 1).sum()

    x, placed = normal(size, size), on_cpu(block)
    return Race(lambda: placed(x), lambda: block(x))


ROWS = [
    ("Shampoo step", "3 jits by hand", None, shampoo),
    ("NUTS, on()", "callback + custom_jvp", None, lambda: nuts(on_cpu)),
    (
        "NUTS, on(only=)",
        "callback + custom_jvp",
        None,
        lambda: nuts(devplace.on("cpu", only="cholesky")),
    ),
    ("eager block, 8x8", "eager JAX", None, lambda: eager(8)),
    ("eager block, 256x256", "eager JAX", None, lambda: eager(256)),
]

if __name__ == "__main__":
    sys.exit(run(ROWS))
