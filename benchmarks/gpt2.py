"""A few steps of fine-tuning the pretrained GPT-2, with its weights and Adam's state on the CPU.

    pip install huggingface_hub safetensors "tokenizers>=1"   # devplace itself needs none of these
    python benchmarks/gpt2.py

It downloads 550 MB once, and needs about 5 GB of memory. The exit status is 1 if the accelerator
holds more than a fifth of what the plain step does.
"""

import json
import pathlib
import sys

import common
import jax
import jax.numpy as jnp
import numpy as np
import transformer
from huggingface_hub import hf_hub_download
from offload import row
from safetensors.numpy import load_file
from tokenizers import Tokenizer

import devplace
from devplace._format.words import short_bytes

NAME = "openai-community/gpt2"
STEPS, BATCH, LENGTH = 3, 1, 64
MOST_MEMORY = 0.2
TEXT = pathlib.Path(__file__).parents[1] / "docs" / "guide.md"
LAYER = dict(
    before_attention="ln_1",
    qkv="attn.c_attn",
    mix="attn.c_proj",
    before_mlp="ln_2",
    up="mlp.c_fc",
    down="mlp.c_proj",
)


def pretrained(layers):
    found = load_file(hf_hub_download(NAME, "model.safetensors"))

    def stacked(name):
        return tuple(
            np.stack([found[f"h.{i}.{name}.{part}"] for i in range(layers)])
            for part in ("weight", "bias")
        )

    return dict(
        words=found["wte.weight"],
        places=found["wpe.weight"],
        layers={ours: stacked(theirs) for ours, theirs in LAYER.items()},
        last=(found["ln_f.weight"], found["ln_f.bias"]),
    )


def main():
    common.start()
    jax.config.update("jax_default_matmul_precision", "highest")
    config = json.loads(pathlib.Path(hf_hub_download(NAME, "config.json")).read_bytes())
    model = transformer.Model(heads=config["n_head"], parts=29, rate=2e-5)  # 50,257 = 29 x 1,733
    ids = Tokenizer.from_pretrained(NAME).compile().encode(TEXT.read_text(encoding="utf-8")).ids
    tokens = jnp.array(ids[: BATCH * (LENGTH + 1)], jnp.int32).reshape(BATCH, -1)

    def train(step, target, compiled_peak):
        state = devplace.transfer(transformer.start(pretrained(config["n_layer"])), target)
        peak = compiled_peak(step, state)
        losses = transformer.train(step, state, [tokens] * STEPS)[1]
        print(f"losses, state on {target + ':':<9}" + "  ".join(f"{x:.5f}" for x in losses))
        return losses, peak, transformer.measured_peak()

    # An allocator's peak never falls, so the step that holds less goes first.
    ours = train(
        transformer.streamed_step(model),
        "cpu",
        lambda step, state: step.plan(state, tokens).peak_bytes[jax.devices()[0]],
    )
    plain = train(
        transformer.plain_step(model),
        "default",
        lambda step, state: transformer.compiled_peak(step, state, tokens),
    )
    np.testing.assert_allclose(ours[0], plain[0], rtol=1e-4)
    rows = [row("memory, as compiled", ours[1], plain[1], short_bytes, MOST_MEMORY)]
    if ours[2] is not None:
        rows.append(row("memory, by the allocator", ours[2], plain[2], short_bytes, MOST_MEMORY))
    print()
    common.report(["", "devplace", "plain", "ratio", "at most"], rows, range(1, 5))
    return any("MISSED" in found[-1] for found in rows)


if __name__ == "__main__":
    sys.exit(main())
