"""Real programs, unedited, within a quarter of what `jax.jit` holds for them.

    pip install numpyro huggingface_hub optax safetensors "tokenizers>=1"
    python benchmarks/tiled_models.py [attention] [nuts] [lora]

`lora` downloads GPT-2 once, and needs about 6 GB of memory. Each must give `jax.jit`'s results.
"""

import functools
import json
import pathlib
import sys

import common
import jax
import jax.numpy as jnp
import numpy as np
from offload import row
from transformer import compiled_peak

import devplace
from devplace._format.words import short_bytes


def normal(*shape, seed=0):
    return jnp.asarray(np.random.default_rng(seed).standard_normal(shape, np.float32))


def within_a_quarter(f, *args):
    """Both jits of a function, and the row for their peaks."""
    plain = jax.jit(f)
    plain_peak = compiled_peak(plain, *args)
    ours = devplace.jit(f, max_bytes=plain_peak // 4)
    plan = ours.plan(*args)
    print(str(plan).partition("steps:")[0])
    return ours, plain, row(f.__name__, plan.peak_bytes["default"], plain_peak, short_bytes, 0.25)


def attention():
    def attention(*qkv):
        loss = lambda *qkv: (jax.nn.dot_product_attention(*qkv, is_causal=True) ** 2).sum()  # noqa: E731
        return jax.value_and_grad(loss, (0, 1, 2))(*qkv)

    qkv = [normal(1, 2048, 8, 32, seed=i) for i in range(3)]
    ours, plain, found = within_a_quarter(attention, *qkv)
    common.assert_close(ours(*qkv), plain(*qkv), 1e-3)
    return found


def nuts():
    import numpyro
    from numpyro import distributions, infer

    def model(x, y):
        a = numpyro.sample("a", distributions.Normal().expand([4, 32]))
        b = numpyro.sample("b", distributions.Normal().expand([32, 32]))
        c = numpyro.sample("c", distributions.Normal().expand([32]))
        numpyro.sample("y", distributions.Normal(jnp.tanh(jnp.tanh(x @ a) @ b) @ c, 9), obs=y)

    x = normal(200_000, 4)
    y = jnp.sin(x.sum(1))
    kernel = infer.NUTS(model, step_size=1e-3, max_tree_depth=2, init_strategy=infer.init_to_median)
    state = kernel.init(jax.random.key(0), 0, model_args=(x[:99], y[:99]))

    def nuts(state, x, y):
        def draw(state, _):
            state = kernel.sample(state, (x, y), {})
            return state, state.z

        energy, slope = jax.value_and_grad(kernel._potential_fn_gen(x, y))(state.z)
        state = state._replace(potential_energy=energy, z_grad=slope)
        return jax.lax.scan(draw, state, length=3)[1]

    ours, plain, found = within_a_quarter(nuts, state, x, y)
    samples = ours(state, x, y)
    assert np.ptp(samples["c"], axis=0).max() > 0, "the chain has not moved"
    common.assert_close(samples, plain(state, x, y), 1e-3)
    return found


def lora():
    import gpt2
    import optax

    config = json.loads(pathlib.Path(gpt2.hf_hub_download(gpt2.NAME, "config.json")).read_bytes())
    stored = gpt2.load_file(gpt2.hf_hub_download(gpt2.NAME, "model.safetensors"))
    params = {name: x for name, x in stored.items() if not name.endswith(".attn.bias")}
    tokenizer = gpt2.Tokenizer.from_pretrained(gpt2.NAME).compile()
    tokens = jnp.array(tokenizer.encode(gpt2.TEXT.read_text(encoding="utf-8")).ids[:1024])
    adapters = {
        name: (normal(len(w), 8) / 50, jnp.zeros((8, w.shape[1])))
        for name, w in params.items()
        if name.endswith("c_attn.weight")
    }
    adam = optax.adam(1e-3)

    def lora(params, state, tokens):
        def loss(adapters):
            merged = params | {name: params[name] + a @ b for name, (a, b) in adapters.items()}
            logits = gpt2.forward(config, merged, tokens)[0][:-1]
            return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[1:]).mean()

        value, grads = jax.value_and_grad(loss)(state[0])
        updates, moments = adam.update(grads, state[1])
        return (optax.apply_updates(state[0], updates), moments), value

    def losses(step, state):
        for _ in range(2):
            state, value = step(state, tokens)
            yield float(value)

    state = adapters, adam.init(adapters)
    *jits, found = within_a_quarter(lora, params, state, tokens)
    got, want = ([*losses(functools.partial(f, params), state)] for f in jits)
    print("losses:", *(f"{a:.5f} ({b:.5f})" for a, b in zip(got, want, strict=True)), "\n")
    np.testing.assert_allclose(got, want, rtol=1e-4)
    return found


def main():
    common.start()
    jax.config.update("jax_default_matmul_precision", "highest")
    chosen = (f for f in (attention, nuts, lora) if f.__name__ in (sys.argv[1:] or [f.__name__]))
    rows = [program() for program in chosen]
    common.report(["peak memory", "devplace", "jax.jit", "ratio", "at most"], rows, range(1, 5))
    return any("MISSED" in found[-1] for found in rows)


if __name__ == "__main__":
    sys.exit(main())
