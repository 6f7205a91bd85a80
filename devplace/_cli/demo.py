"""`devplace demo`: the gradient of a batched pseudo-inverse, with the SVD on the CPU."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

import devplace
from devplace._cli import by_qr, machine
from devplace._cli.accelerator import ensure_accelerator
from devplace._report import display
from devplace._report.stopwatch import interleaved, short_time

SHAPE = (4096, 7, 64)
TOLERANCE = 1e-3


def gradient(pinv: Callable[[jax.Array], jax.Array]) -> Callable[[jax.Array], jax.Array]:
    def loss(x: jax.Array) -> jax.Array:
        h = jnp.tanh(x)
        inverse = pinv(h)
        return jnp.tanh(inverse).sum()

    return jax.grad(loss)


def run(shape: tuple[int, ...] = SHAPE, budget: float = 3.0) -> int:
    ensure_accelerator()
    data = np.random.default_rng(0).normal(size=shape).astype(np.float32)
    x, x_on_cpu = jnp.asarray(data), devplace.transfer(data, "cpu")
    plain = jax.jit(gradient(jnp.linalg.pinv))
    rival = jax.jit(gradient(by_qr.pinv))
    placed = devplace.jit(gradient(devplace.on("cpu")(jnp.linalg.pinv)))

    size = " x ".join(map(str, shape))
    print(f'The gradient of pinv for a {size} batch, with pinv under on("cpu").')
    print(f"{machine.summary()}\n\n{placed.plan(x)}\n")

    want = np.asarray(plain(x_on_cpu))
    difference = np.abs(np.asarray(placed(x)) - want).max() / np.abs(want).max()
    agrees = difference < TOLERANCE
    verdict = "matches" if agrees else "DIFFERS FROM"
    print(f"The gradient {verdict} plain JAX's (relative difference {difference:.0e}).\n")

    times = interleaved(
        {
            "all on the accelerator": lambda: plain(x),
            "the same, by way of a QR": lambda: rival(x),
            "all on the CPU": lambda: plain(x_on_cpu),
            "placed by devplace": lambda: placed(x),
        },
        budget,
    )
    base = times["placed by devplace"].median
    rows = [
        [name, short_time(t.median), f"{t.spread:.0%}", f"{t.median / base:.2f}"]
        for name, t in times.items()
    ]
    print(display.table(["", "median", "spread", "against placed"], rows, [1, 2, 3]))
    if display.is_stand_in():
        print(f"\n{display.paragraph(f'No GPU was used. {display.STAND_IN}')}")
    return 0 if agrees else 1
