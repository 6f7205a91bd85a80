"""A GPT-2 style transformer and its Adam step: plain, streamed by devplace, offloaded by JAX."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import devplace


@dataclasses.dataclass(frozen=True)
class Model:
    heads: int
    parts: int = 1
    """In how many parts the vocabulary is scored. It must divide the vocabulary's size."""
    rate: float = 1e-3


def initial(layers, width, vocabulary, length):
    """Random weights as NumPy arrays. Those of the layers are stacked."""
    random = np.random.default_rng(0)

    def normal(*shape):
        return 0.02 * random.standard_normal(shape, np.float32)

    def dense(inputs, outputs):
        return normal(layers, inputs, outputs), np.zeros((layers, outputs), np.float32)

    def norm(*shape):
        return np.ones(shape, np.float32), np.zeros(shape, np.float32)

    stack = dict(
        before_attention=norm(layers, width),
        qkv=dense(width, 3 * width),
        mix=dense(width, width),
        before_mlp=norm(layers, width),
        up=dense(width, 4 * width),
        down=dense(4 * width, width),
    )
    words, places = normal(vocabulary, width), normal(length, width)
    return dict(words=words, places=places, layers=stack, last=norm(width))


def _dense(x, weights):
    return x @ weights[0] + weights[1]


def _norm(x, weights):
    x = x - x.mean(-1, keepdims=True)
    return x * lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-5) * weights[0] + weights[1]


def _layer(model, w, h):
    qkv = _dense(_norm(h, w["before_attention"]), w["qkv"])
    q, k, v = jnp.unstack(qkv.reshape(*h.shape[:2], 3, model.heads, -1), axis=2)
    attended = jax.nn.dot_product_attention(q, k, v, is_causal=True)
    h = h + _dense(attended.reshape(h.shape), w["mix"])
    return h + _dense(jax.nn.gelu(_dense(_norm(h, w["before_mlp"]), w["up"])), w["down"])


def _same(x):
    return x


def _look_up(model, words, places, tokens):
    """The first activations, the embedding of each next token, and the vocabulary in parts."""
    given, following = tokens[:, :-1], tokens[:, 1:]
    parts = words.reshape(model.parts, -1, words.shape[1])
    return words[given] + places[: given.shape[1]], words[following], parts


def _score(h, right, parts, last, fetch=_same):
    h = _norm(h, last)
    sums = lax.map(lambda part: jax.nn.logsumexp(h @ fetch(part).T, -1), parts)
    return (jax.nn.logsumexp(sums, 0) - (h * right).sum(-1)).mean()


def loss(model, params, tokens, fetch=_same, save=_same, beside=_same):
    """The mean cross-entropy of each next token.

    `fetch` brings weights to the accelerator, `save` wraps a layer, and `beside` wraps work that
    should run where the weights are.
    """
    h, right, parts = beside(functools.partial(_look_up, model))(
        params["words"], params["places"], tokens
    )
    layer = save(lambda h, w: _layer(model, fetch(w), h))
    if isinstance(params["layers"], list):
        h = functools.reduce(layer, params["layers"], h)
    else:
        h, _ = lax.scan(lambda h, w: (layer(h, w), None), h, params["layers"])
    return _score(h, right, parts, fetch(params["last"]), fetch)


def start(params):
    """The state of training: weights, Adam's two moments, and the number of steps taken."""
    zeros = functools.partial(jax.tree.map, np.zeros_like)
    return (params, zeros(params), zeros(params)), np.zeros((), np.float32)


def adam(model, count, weights, grads):
    params, mean, square = weights
    mean = jax.tree.map(lambda m, g: 0.9 * m + 0.1 * g, mean, grads)
    square = jax.tree.map(lambda s, g: 0.999 * s + 0.001 * g * g, square, grads)

    def update(p, m, s):
        return p - model.rate * m / (1 - 0.9**count) / (jnp.sqrt(s / (1 - 0.999**count)) + 1e-8)

    return jax.tree.map(update, params, mean, square), mean, square


def step_of(model):
    """A step of training in ordinary JAX."""

    def step(state, tokens):
        weights, count = state
        value, grads = jax.value_and_grad(loss, 1)(model, weights[0], tokens)
        return (adam(model, count + 1, weights, grads), count + 1), value

    return step


def plain_step(model):
    """Everything on the accelerator."""
    return jax.jit(step_of(model), donate_argnums=0)


def streamed_step(model):
    """The state lives on the CPU. A layer's weights visit, and its activations wait on the CPU."""
    placed = functools.partial(
        loss,
        fetch=lambda w: devplace.transfer(w, "home"),
        save=devplace.on("home", residuals="cpu"),
        beside=devplace.on("cpu"),
    )

    @devplace.jit(donate_argnums=0)
    def step(state, tokens):
        weights, count = state
        value, grads = jax.value_and_grad(placed, 1)(model, weights[0], tokens)
        with devplace.on("cpu"):
            state = adam(model, count + 1, weights, grads), count + 1
        return devplace.transfer(state, "cpu"), value

    return step


def pinned_step(model, pinned):
    """JAX's own offloading, with the backward pass written out. The state's sharding is `pinned`.

    Each layer's input waits in pinned memory too. On the way back a layer is computed again, and
    Adam updates it at once, so that the accelerator never holds the gradients of two.
    """
    fetch = functools.partial(jax.device_put, device=jax.memory.Space.Device)
    put_back = functools.partial(jax.device_put, device=jax.memory.Space.Host)

    @functools.partial(jax.jit, donate_argnums=0, out_shardings=(pinned, None))
    def step(state, tokens):
        weights, count = state[0], fetch(state[1]) + 1
        stacks = tuple(part["layers"] for part in weights)
        rest = tuple(fetch({k: v for k, v in part.items() if k != "layers"}) for part in weights)
        embedded, embed_back = jax.vjp(
            lambda p: (*_look_up(model, p["words"], p["places"], tokens), p["last"]), rest[0]
        )

        def forward(h, w):
            return _layer(model, fetch(w), h), put_back(h)

        def backward(cotangent, waiting):
            one, h = fetch(waiting)
            layer_back = jax.vjp(functools.partial(_layer, model), one[0], h)[1]
            grads, cotangent = layer_back(cotangent)
            return cotangent, put_back(adam(model, count, one, grads))

        h, inputs = lax.scan(forward, embedded[0], stacks[0])
        value, (cotangent, *others) = jax.value_and_grad(_score, (0, 1, 2, 3))(h, *embedded[1:])
        cotangent, stacks = lax.scan(backward, cotangent, (stacks, inputs), reverse=True)
        rest = adam(model, count, rest, *embed_back((cotangent, *others)))
        weights = tuple(r | {"layers": s} for r, s in zip(rest, stacks, strict=True))
        return (weights, count), value

    return step


def train(step, state, batches):
    """The last state, and the loss of each step."""
    losses = []
    for tokens in batches:
        state, value = step(state, jnp.asarray(tokens))
        losses.append(float(value))
    return state, losses


def compiled_peak(step, *args):
    """The device memory that XLA sets aside for a call of a `jax.jit`."""
    m = step.lower(*args).compile().memory_analysis()
    held = m.argument_size_in_bytes + m.output_size_in_bytes - m.alias_size_in_bytes
    return held + m.temp_size_in_bytes


def measured_peak():
    """The most that the accelerator's allocator has held so far, or None if it does not say."""
    return (jax.devices()[0].memory_stats() or {}).get("peak_bytes_in_use")
