"""The pretrained GPT-2, in ordinary JAX, generating and fine-tuning within `max_bytes`.

    pip install huggingface_hub optax safetensors "tokenizers>=1" # devplace needs none of these
    python benchmarks/gpt2.py

It downloads 550 MB once, and needs about 8 GB of memory. Nothing in the model mentions devplace.
"""

import functools
import json
import pathlib
import sys

import common
import jax
import jax.numpy as jnp
import numpy as np
import optax
import transformer
from huggingface_hub import hf_hub_download
from jax import lax
from offload import row
from safetensors.numpy import load_file
from tokenizers import Tokenizer

import devplace
from devplace._format.words import short_bytes

NAME = "openai-community/gpt2"
PROMPT, NEW_TOKENS = "The best way to run a model that is larger than your GPU is", 16
STEPS, LENGTH = 3, 64
TEXT = pathlib.Path(__file__).parents[1] / "docs" / "guide.md"


def norm(params, name, x):
    x = x - x.mean(-1, keepdims=True)
    x = x * lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-5)
    return x * params[f"{name}.weight"] + params[f"{name}.bias"]


def dense(params, name, x):
    return x @ params[f"{name}.weight"] + params[f"{name}.bias"]


def forward(config, params, tokens, start=0, cache=None):
    """The logits after each token, and the keys and values that have been seen so far."""
    places, seen = start + jnp.arange(len(tokens)), []
    h = params["wte.weight"][tokens] + params["wpe.weight"][places]
    for i in range(config["n_layer"]):
        qkv = dense(params, f"h.{i}.attn.c_attn", norm(params, f"h.{i}.ln_1", h))
        q, k, v = jnp.unstack(qkv.reshape(len(tokens), 3, config["n_head"], -1), axis=1)
        if cache is not None:
            k, v = (
                lax.dynamic_update_slice_in_dim(*x, start, 0)
                for x in zip(cache[i], (k, v), strict=True)
            )
        seen.append((k, v))
        attended = jax.nn.dot_product_attention(q, k, v, mask=jnp.arange(len(k)) <= places[:, None])
        h = h + dense(params, f"h.{i}.attn.c_proj", attended.reshape(h.shape))
        wide = dense(params, f"h.{i}.mlp.c_fc", norm(params, f"h.{i}.ln_2", h))
        h = h + dense(params, f"h.{i}.mlp.c_proj", jax.nn.gelu(wide))
    return norm(params, "ln_f", h) @ params["wte.weight"].T, seen


def generate(config, params, prompt):
    shape = len(prompt) + NEW_TOKENS, config["n_head"], config["n_embd"] // config["n_head"]
    logits, cache = forward(
        config, params, prompt, 0, [(jnp.zeros(shape),) * 2] * config["n_layer"]
    )

    def advance(state, place):
        token, cache = state
        logits, cache = forward(config, params, token[None], place, cache)
        return (logits[0].argmax(), cache), token

    return lax.scan(advance, (logits[-1].argmax(), cache), len(prompt) + jnp.arange(NEW_TOKENS))[1]


ADAM = optax.adam(2e-5)


def step(config, state, tokens):
    def loss(params):
        logits = forward(config, params, tokens[:-1])[0]
        return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[1:]).mean()

    params, moments = state
    value, grads = jax.value_and_grad(loss)(params)
    updates, moments = ADAM.update(grads, moments)
    return (optax.apply_updates(params, updates), moments), value


def generating(config, params, tokenizer):
    prompt, f = (
        np.array(tokenizer.encode(PROMPT).ids, np.int32),
        functools.partial(generate, config),
    )
    weights = sum(x.nbytes for x in params.values())
    ours = devplace.jit(f, max_bytes=weights // 3)
    placed = ours.place(params, prompt)
    tokens = np.asarray(ours(*placed))
    np.testing.assert_array_equal(tokens, jax.jit(f)(params, prompt))
    print(f"{PROMPT}{tokenizer.decode(tokens.tolist())!r}")
    plan = ours.plan(*placed)
    beside = sum(len(segment.kernels) for segment in plan.segments)
    moved = short_bytes(plan.to_dict()["traffic"]["nbytes"])
    print(f"{beside} products run beside their weights, and {moved} cross.")
    peak = plan.peak_bytes["default"]
    return row("generation, against the weights", peak, weights, short_bytes, 1 / 3)


def fine_tuning(config, params, tokenizer):
    tokens = jnp.array(tokenizer.encode(TEXT.read_text(encoding="utf-8")).ids[: LENGTH + 1])
    f, state = functools.partial(step, config), (params, jax.eval_shape(ADAM.init, params))
    plain = jax.jit(f, donate_argnums=0)
    plain_peak = transformer.compiled_peak(plain, state, tokens)
    ours = devplace.jit(f, max_bytes=plain_peak // 10, donate_argnums=0)

    def start():
        return params, jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), state[1])

    placed = ours.place(start(), tokens)[0]
    peak = ours.plan(placed, tokens).peak_bytes["default"]
    losses = transformer.train(ours, placed, [tokens] * STEPS)[1]
    want = transformer.train(plain, jax.tree.map(jnp.array, start()), [tokens] * STEPS)[1]
    print("losses:", *(f"{a:.5f} ({b:.5f})" for a, b in zip(losses, want, strict=True)), "\n")
    np.testing.assert_allclose(losses, want, rtol=1e-4)
    return row("Adam, against the plain step", peak, plain_peak, short_bytes, 0.1)


def main():
    common.start()
    jax.config.update("jax_default_matmul_precision", "highest")
    config = json.loads(pathlib.Path(hf_hub_download(NAME, "config.json")).read_bytes())
    stored = load_file(hf_hub_download(NAME, "model.safetensors"))
    params = {name: x for name, x in stored.items() if not name.endswith(".attn.bias")}  # Masks.
    tokenizer = Tokenizer.from_pretrained(NAME).compile()
    rows = [measure(config, params, tokenizer) for measure in (generating, fine_tuning)]
    common.report(["peak memory", "devplace", "peer", "ratio", "at most"], rows, range(1, 5))
    return any("MISSED" in found[-1] for found in rows)


if __name__ == "__main__":
    sys.exit(main())
