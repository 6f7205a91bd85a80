"""Seeded networks with no annotation in them, and the jobs that people do with such networks."""

import random

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

WIDTH, DEPTH = 128, 12
LAYER = WIDTH * WIDTH * 4


def _norm(h):
    return h * lax.rsqrt((h * h).mean(-1, keepdims=True) + 1e-3)


def _branching(h, p):
    return lax.cond(h.sum() > 0, lambda: jnp.tanh(h @ p["w"]), lambda: h @ p["w"].T / 2)


def _recurrent(h, p):
    return lax.scan(lambda c, _: (jnp.tanh(c @ p["w"] + p["b"]), None), h, length=3)[0]


LAYERS = [
    lambda h, p: jnp.tanh(h @ p["w"] + p["b"]),
    lambda h, p: h + jax.nn.gelu(_norm(h) @ p["w"]) @ p["w"].T / 4,
    lambda h, p: jnp.tanh(h @ (p["w"] * jax.nn.sigmoid(p["b"]))),
    lambda h, p: jnp.tanh(h @ p["w"][:, : WIDTH // 2]) @ p["w"][: WIDTH // 2],
    lambda h, p: jnp.sin(jnp.einsum("bi,ji->bj", h, p["w"].astype(jnp.float16).astype("f"))),
    _branching,
    _recurrent,
]


def _scanned(layer, ps, h):
    return lax.scan(lambda h, p: (layer(h, p), None), h, ps)[0]


def _listed(layer, ps, h):
    for p in ps:
        h = layer(h, p)
    return h


def _row(ps, i):
    return jax.tree.map(lambda x: x[i], ps)


def _grouped(ps):
    return jax.tree.map(lambda x: x.reshape(3, -1, *x.shape[1:]), ps)


FORMS = {
    "list": _listed,
    "scan": _scanned,
    "backwards": lambda f, ps, h: lax.scan(lambda h, p: (f(h, p), None), h, ps, reverse=True)[0],
    "indexed": lambda f, ps, h: lax.fori_loop(0, DEPTH, lambda i, h: f(h, _row(ps, i)), h),
    "unrolled": lambda f, ps, h: _listed(f, [_row(ps, i) for i in range(DEPTH)], h),
    "nested": lambda f, ps, h: _scanned(lambda h, group: _scanned(f, group, h), _grouped(ps), h),
    "scaled first": lambda f, ps, h: _scanned(f, jax.tree.map(lambda x: x * 0.9, ps), h),
}


def _loss(model):
    return lambda ps, x: (model(ps, x) ** 2).mean()


def _sampling(model):
    def advance(ps, state):
        return state[0] + 1, jnp.tanh(model(ps, state[1]))

    return lambda ps, x: lax.while_loop(lambda s: s[0] < 3, lambda s: advance(ps, s), (0, x))[1]


def _descent(model):
    def step(ps, x):
        grads = jax.grad(_loss(model))(ps, x)
        norm = jnp.sqrt(sum((g**2).sum() for g in jax.tree.leaves(grads)))
        return jax.tree.map(lambda p, g: p - 0.1 * g / (1 + norm), ps, grads)

    return step


def _two_steps(model):
    return lambda ps, x: lax.scan(lambda ps, _: (_descent(model)(ps, x), None), ps, length=2)[0]


JOBS = {
    "inference": lambda model: model,
    "sampling": _sampling,
    "gradient": lambda model: jax.value_and_grad(_loss(model)),
    "gradient of the input": lambda model: jax.grad(_loss(model), 1),
    "descent": _descent,
    "two steps in a scan": _two_steps,
}


def weights(form="scan", depth=DEPTH):
    rng = np.random.default_rng(0)
    stack = dict(
        w=rng.standard_normal((depth, WIDTH, WIDTH), "f") / np.float32(WIDTH**0.5),
        b=rng.standard_normal((depth, WIDTH), "f") / 4,
    )
    return [_row(stack, i) for i in range(depth)] if form == "list" else stack


def batch(rows):
    return np.random.default_rng(1).standard_normal((rows, WIDTH), "f")


def case(seed):
    """A description, a function, its arguments as NumPy arrays, and a budget that it exceeds."""
    draw = random.Random(seed)
    form, job, kind = draw.choice([*FORMS]), draw.choice([*JOBS]), draw.randrange(len(LAYERS))
    wrap, rows = draw.choice([lambda f: f, jax.jit, jax.checkpoint]), draw.choice([4, 48])
    f = JOBS[job](lambda ps, x: FORMS[form](wrap(LAYERS[kind]), ps, x))
    layers = draw.choice([11, 14, 20])
    name = f"{job}, {form}, layer {kind} under {wrap.__name__}, {rows} rows, {layers} layers' room"
    return name, f, (weights(form), batch(rows)), layers * LAYER
