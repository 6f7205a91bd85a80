"""Generating on the CPU, beside the weights: a Llama-shaped decoder in three formats.

    python benchmarks/generate.py [tokens] [link] [rows] [--llama-cpp PYTHON] [--tiny]

`tokens` runs the decoder under `on("cpu")`. `link` keeps a third of its weights at home. `rows`
sets one product's kernel against XLA's, from 1 to 512 rows. The exit status is the number of limits
missed.

llama.cpp is the peer if PYTHON is that of an environment with `pip install gguf llama-cpp-python`.
Let pip build it for this machine, since a ready-made build can be ten times slower. It rounds the
activations to 8 bits for the two small formats, and devplace does not.
"""

import argparse
import contextlib
import functools
import json
import pathlib
import statistics
import subprocess
import sys
import tempfile
from typing import NamedTuple
from unittest import mock

import common
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from llama import norm

import devplace
from devplace._compat import standin
from devplace._core import cores
from devplace._kernels.dot import tuning
from devplace._report import display
from devplace._report.stopwatch import interleaved

BF16, GROUP, HEAD = jnp.bfloat16, 32, 64
AT_LEAST = {"bfloat16": 0.8, "int8": 0.7, "4 bits": 0.4}
ROWS = 1, 2, 3, 4, 8, 12, 16, 24, 32, 64, 128, 512


class Shape(NamedTuple):
    layers: int = 8
    width: int = 2048
    hidden: int = 5632
    key_heads: int = 4
    words: int = 8192
    tokens: int = 32


TINY = Shape(layers=3, width=512, hidden=1024, key_heads=2, words=512, tokens=3)


@functools.cache
def matrix(form, rows, columns):
    """Random weights as a format stores them, with a spread of about `rows ** -0.5`."""
    random, spread = np.random.default_rng(0), rows**-0.5
    if form == "4 bits":
        scales = random.uniform(0.15, 0.3, (rows // GROUP, 1, columns)) * spread
        return random.integers(0, 256, (rows // 2, columns), "uint8"), scales.astype(BF16)
    whole = random.integers(-127, 128, (rows, columns), "int8")
    if form == "int8":
        return whole, (random.uniform(0.01, 0.02, columns) * spread).astype(BF16)
    return ((whole * np.float32(spread / 73)).astype(form),)


def unpacked(stored):
    if len(stored) == 1:
        return stored[0]
    w, scales = stored
    if w.dtype == np.int8:
        return w.astype(BF16) * scales
    whole = jnp.stack([w & 15, w >> 4], 1).astype("int8") - 8
    return (whole.astype(BF16).reshape(-1, GROUP, w.shape[1]) * scales).reshape(-1, w.shape[1])


def on_cpu(tree):
    """Each array gets memory of its own, so that no layer finds its weights in the cache."""
    return devplace.transfer(jax.tree.map(np.array, tree), "cpu")


def weights(shape, form):
    width, hidden, keys = shape.width, shape.hidden, shape.key_heads * HEAD
    sizes = dict(q=(width, width), k=(width, keys), v=(width, keys), o=(width, width))
    sizes |= dict(gate=(width, hidden), up=(width, hidden), down=(hidden, width))
    dtype = "float32" if form == "float32" else "bfloat16"
    layer = {name: matrix(form, *size) for name, size in sizes.items()}
    layer |= dict.fromkeys(["before_attention", "before_mlp"], np.ones(width, dtype))
    ends = dict(words=matrix(dtype, shape.words, width)[0], last=np.ones(width, dtype))
    ends |= dict(scores=matrix(form, width, shape.words))
    return on_cpu(ends | {"layers": [layer] * shape.layers})


def rotated(x, place):
    angles = place * 1e4 ** -(jnp.arange(HEAD // 2) / (HEAD // 2))
    (a, b), cos, sin = jnp.split(x, 2, -1), jnp.cos(angles), jnp.sin(angles)
    return jnp.concatenate([a * cos - b * sin, a * sin + b * cos], -1).astype(x.dtype)


def layer(w, h, cache, place):
    x = norm(h, w["before_attention"])
    q, k, v = ((x @ unpacked(w[name])).reshape(-1, HEAD) for name in "qkv")
    keys, values = cache[0].at[:, place].set(rotated(k, place)), cache[1].at[:, place].set(v)
    q = rotated(q, place).reshape(len(keys), -1, HEAD)
    scores = jnp.einsum("hgd,htd->hgt", q, keys, preferred_element_type="float32") / HEAD**0.5
    shares = jax.nn.softmax(scores, where=jnp.arange(keys.shape[1]) <= place).astype(h.dtype)
    h += jnp.einsum("hgt,htd->hgd", shares, values).reshape(h.shape) @ unpacked(w["o"])
    x = norm(h, w["before_mlp"])
    h += (jax.nn.silu(x @ unpacked(w["gate"])) * (x @ unpacked(w["up"]))) @ unpacked(w["down"])
    return h, (keys, values)


def generate(shape, params, first):
    def advance(state, place):
        h, caches = params["words"][state[0], None], []
        for w, cache in zip(params["layers"], state[1], strict=True):
            h, cache = layer(w, h, cache, place)
            caches.append(cache)
        scores = norm(h, params["last"]) @ unpacked(params["scores"])
        return (scores.argmax(), caches), scores.max()

    empty = jnp.zeros((shape.key_heads, shape.tokens, HEAD), params["last"].dtype)
    return lax.scan(advance, (first, [(empty, empty)] * shape.layers), jnp.arange(shape.tokens))[1]


@contextlib.contextmanager
def llama_cpp(python, shape, form):
    """A function that has llama.cpp generate as many tokens, in a process that waits meanwhile."""
    script = pathlib.Path(__file__).with_name("generate_peer.py")
    settings = shape._asdict() | dict(head=HEAD, form=form, threads=cores.threads())
    with tempfile.TemporaryDirectory() as folder:
        command = [python, script, f"{folder}/model.gguf", json.dumps(settings)]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as peer:

            def ask():
                peer.stdin.write(b"\n")
                peer.stdin.flush()
                if not peer.stdout.readline():
                    sys.exit(f"llama.cpp failed under {python}. Its own message is above.")

            yield ask


def speedup(times, ours, peer):
    pairs = zip(times[peer].samples, times[ours].samples, strict=True)
    return statistics.median(theirs / mine for theirs, mine in pairs)


def verdict(ratio, least):
    return [f"{ratio:.2f}", f"{least:g}" + " MISSED" * (ratio < least)]


def tokens(shape, python):
    table = []
    for form, least in AT_LEAST.items():
        params, first = weights(shape, form), np.int32(1)
        ours = devplace.jit(common.on_cpu(functools.partial(generate, shape)))
        once = functools.partial(generate, shape._replace(tokens=1))
        want = np.asarray(jax.jit(once)(params, first), "f")
        common.assert_close(np.asarray(ours(params, first)[:1], "f"), want, 0.1)
        with contextlib.ExitStack() as stack:
            runs = {"ours": functools.partial(ours, params, first)}
            if python:
                runs["peer"] = stack.enter_context(llama_cpp(python, shape, form))
            times = interleaved(runs, 0, 5, rest=0.1)
        speeds = [f"{shape.tokens / t.median:.1f}" for t in times.values()]
        ratio = verdict(speedup(times, "ours", "peer"), least) if python else [""] * 3
        table.append([form, *speeds, *ratio])
    return ["tokens a second", "devplace", "llama.cpp", "ratio", "at least"], table


def link(shape, _):
    """The stand-in's home is the same CPU, so the weights are float32, which XLA reads quickly.

    Its link is slowed to 0.4 of the speed at which the kernel reads memory. A GPU's is as it is.
    """
    shape = shape._replace(tokens=min(shape.tokens, 4))
    f, params, first = functools.partial(generate, shape), weights(shape, "float32"), np.int32(1)
    nbytes = sum(x.nbytes for x in jax.tree.leaves([params["layers"], params["scores"]]))
    everything, figures = functools.partial(devplace.jit(common.on_cpu(f)), params, first), {}
    if display.is_stand_in():
        memory = nbytes * shape.tokens / interleaved({"cpu": everything}, 0)["cpu"].median
        figures = dict(link=0.4 * memory, cpu_memory=memory)
        standin.link.set_link_speed(figures["link"])

    runs = {"home": functools.partial(jax.jit(f), devplace.transfer(params, "default"), first)}
    with devplace.speeds(**figures):
        for name, function in dict(beside=f, streamed=devplace.on("home")(f)).items():
            jitted = devplace.jit(function, max_bytes=nbytes // 3)
            runs[name] = functools.partial(jitted, *jitted.place(params, first))
            common.assert_close(runs[name](), runs["home"](), 1e-2)
        times = interleaved(runs, 0, 5)
    standin.link.set_link_speed(None)

    placed = jax.tree.leaves(runs["beside"].args[0])
    at_home = sum(x.nbytes for x in placed if x.devices() == {jax.devices()[0]}) / nbytes
    # When weights stream, the work at home hides behind the link. Beside them it is taken off.
    whole, streamed = times["beside"].median, times["streamed"].median
    rest = whole - at_home * times["home"].median

    def speeds(seconds):
        return [f"{shape.tokens / t:.1f}" for t in (seconds, streamed)]

    return ["tokens a second", "beside", "streamed", "ratio", "at least"], [
        [f"{at_home:.0%} at home: the whole call", *speeds(whole), f"{streamed / whole:.2f}", ""],
        ["the other weights", *speeds(rest), *verdict(streamed / rest, 2)],
    ]


def rows(shape, _):
    """How many times as fast the kernel is as XLA. In brackets it is not chosen, but was forced."""
    forms = [("float32", False), ("float32", True), ("bfloat16", False), ("bfloat16", True)]
    forms += [("int8", False), ("4 bits", False)]
    table = []
    for form, is_transposed in forms:
        ws = on_cpu([matrix(form, shape.width, shape.width)] * shape.layers)

        def model(h, ws, is_transposed=is_transposed):
            for w in map(unpacked, ws):
                h = h @ (w.T if is_transposed else w)
            return h

        cells, missed = [], False
        for count in ROWS[: 2 if shape == TINY else None]:
            is_chosen = count <= tuning.MOST_ROWS
            if count > 4 * tuning.MOST_ROWS:
                cells.append("XLA's")
                continue
            h = on_cpu(
                matrix("float32" if form == "float32" else "bfloat16", count, shape.width)[0]
            )
            with mock.patch.object(tuning, "MOST_ROWS", count):
                ours = functools.partial(devplace.jit(common.on_cpu(model)), h, ws)
                ours()
            runs = {"ours": ours, "peer": functools.partial(jax.jit(model), h, ws)}
            ratio = speedup(interleaved(runs, 0.2, 3), "ours", "peer")
            cells.append(f"{ratio:.2f}" if is_chosen else f"({ratio:.2f})")
            missed |= is_chosen and ratio < 1
        table.append([form + ", transposed" * is_transposed, *cells, "1" + " MISSED" * missed])
    return ["against XLA, by rows", *map(str, ROWS[: len(cells)]), "at least"], table


def main():
    measures = {measure.__name__: measure for measure in (tokens, link, rows)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("measures", nargs="*", help=f"any of {', '.join(measures)}")
    parser.add_argument("--llama-cpp", metavar="PYTHON", help="a Python that has llama_cpp")
    parser.add_argument("--tiny", action="store_true", help="only check that it runs")
    options = parser.parse_args()
    if unknown := set(options.measures) - set(measures):
        parser.error(f"there is no measure called {unknown.pop()}")
    common.start()
    # Otherwise the stand-in imitates TF32, by rounding a copy of the weights in each call.
    jax.config.update("jax_default_matmul_precision", "highest")
    missed = 0
    for name in options.measures or measures:
        header, table = measures[name](TINY if options.tiny else Shape(), options.llama_cpp)
        common.report(header, table, range(1, len(header)))
        missed += sum("MISSED" in row[-1] for row in table)
    return missed


if __name__ == "__main__":
    sys.exit(main())
