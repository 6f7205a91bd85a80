"""Llama-shaped models within 24 GB, planned from shapes alone by XLA's compiler for an H100.

    python benchmarks/llama.py    # It needs JAX's CUDA plugin, as `make test-h100` has, but no GPU.

Nothing is run, and no weights are made. The time includes tracing and compiling every segment.
"""

import functools
import pathlib
import sys
import time
from typing import NamedTuple
from unittest import mock

import common
import jax
import jax.numpy as jnp
import transformer
from jax import lax
from offload import moved

import devplace
from devplace._compat import jits
from devplace._core.prices import DESKTOP
from devplace._format.words import short_bytes

BUDGET, MOST_SECONDS, LENGTH, HEAD = 24 * 10**9, 60, 2048, 128


class Shape(NamedTuple):
    layers: int
    width: int
    hidden: int
    key_heads: int = 8
    vocabulary: int = 128_256


def weights(shape, dtype):
    layers, width, hidden, key_heads, vocabulary = shape

    def array(*sizes):
        return jax.ShapeDtypeStruct(sizes, dtype)

    sizes = dict(q=(width, width), o=(width, width), gate=(width, hidden), up=(width, hidden))
    sizes |= dict(k=(width, key_heads * HEAD), v=(width, key_heads * HEAD), down=(hidden, width))
    sizes |= dict(before_attention=(width,), before_mlp=(width,))
    stack = {name: array(layers, *size) for name, size in sizes.items()}
    ends = dict(words=array(vocabulary, width), scores=array(width, vocabulary), last=array(width))
    return ends | {"layers": stack}


def norm(x, scale):
    wide = x.astype(jnp.float32)
    return (wide * lax.rsqrt((wide * wide).mean(-1, keepdims=True) + 1e-5)).astype(x.dtype) * scale


def rotated(x):
    angles = jnp.arange(len(x))[:, None, None] * 5e5 ** -jnp.linspace(0, 1, HEAD // 2)
    (a, b), cos, sin = jnp.split(x, 2, -1), jnp.cos(angles), jnp.sin(angles)
    return jnp.concatenate([a * cos - b * sin, a * sin + b * cos], -1).astype(x.dtype)


def layer(h, w):
    x = norm(h, w["before_attention"])
    q, k, v = ((x @ w[name]).reshape(len(h), -1, HEAD) for name in "qkv")
    attended = jax.nn.dot_product_attention(rotated(q), rotated(k), v, is_causal=True)
    h = h + attended.reshape(h.shape) @ w["o"]
    x = norm(h, w["before_mlp"])
    return h + (jax.nn.silu(x @ w["gate"]) * (x @ w["up"])) @ w["down"], None


def logits(params, tokens):
    params = jax.tree.map(lambda x: x.astype(jnp.bfloat16), params)
    h = lax.scan(layer, params["words"][tokens], params["layers"])[0]
    return (norm(h, params["last"]) @ params["scores"]).astype(jnp.float32)


def loss(params, tokens):
    scores = jax.nn.log_softmax(logits(params, tokens))
    return -jnp.take_along_axis(scores, jnp.roll(tokens, -1)[:, None], 1).mean()


def adam_step(state, count, tokens):
    value, grads = jax.value_and_grad(loss)(state[0], tokens)
    return transformer.adam(transformer.Model(heads=0), count, state, grads), value


def main():
    jax.config.update("jax_platforms", "cpu")
    sys.path.insert(0, str(pathlib.Path(__file__).parents[1] / "tests"))
    import h100

    tokens, rows = jax.ShapeDtypeStruct((LENGTH,), jnp.int32), []
    small, large = (
        weights(Shape(32, 4096, 14336), "float32"),
        weights(Shape(80, 8192, 28672), "bfloat16"),
    )
    jit = functools.partial(devplace.jit, max_bytes=BUDGET)
    jobs = [
        ("Adam step", jit(adam_step, donate_argnums=0), small, ((small,) * 3, 1.0, tokens)),
        ("inference", jit(lambda *xs: logits(*xs).argmax(-1)), large, (large, tokens)),
    ]
    for name, f, params, args in jobs:
        start = time.perf_counter()
        # A described device cannot be timed or called, so it gets no fast path for calls.
        speeds = devplace.speeds(**DESKTOP._asdict())
        with jax.default_device(h100.device()), mock.patch.object(jits, "direct_call"), speeds:
            plan = f.plan(*f.place(*args))
            peak, seconds = plan.peak_bytes[h100.device()], time.perf_counter() - start
        count = sum(x.size for x in jax.tree.leaves(params))
        traffic = [short_bytes(moved(plan.main.steps, way)) for way in (True, False)]
        verdict = "MISSED" * (peak > BUDGET or seconds > MOST_SECONDS)
        rows.append(
            [
                name,
                f"{count / 1e9:.1f} billion",
                short_bytes(peak),
                *traffic,
                f"{seconds:.0f} s",
                verdict,
            ]
        )
    common.report(
        ["", "weights", "peak", "fetched", "sent back", "planned in", ""], rows, range(1, 6)
    )
    return sum(bool(found[-1]) for found in rows)


if __name__ == "__main__":
    sys.exit(main())
