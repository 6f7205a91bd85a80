"""`max_bytes` on unedited models. `python benchmarks/budget.py [WORD ...]` picks measures.

The words are: crossing, hand, link, first and planning. The exit status is the number of limits
that were missed.
"""

import sys
import time

import common
import jax
import jax.numpy as jnp
import numpy as np
import offload
import transformer
from offload import Job, Trainer, row

import devplace
from devplace._compat import standin
from devplace._format.words import short_bytes
from devplace._report import display
from devplace._report.stopwatch import interleaved, short_time

WIDE = dict(width=512, vocabulary=1024, batch=2, length=64)
"""A layer of this width has 12.6 MB of weights."""


def budgeted(model, max_bytes):
    return devplace.jit(transformer.step_of(model), max_bytes=max_bytes, donate_argnums=0)


def placed_trainer(job, max_bytes):
    step = budgeted(job.model, max_bytes)
    return Trainer(step, step.place(job.state, job.tokens)[0], job.tokens)


def separate(job, layers=offload.LAYERS):
    """The weights as NumPy arrays, with a list of layers in place of their stacks."""
    params = job.state[0][0]
    rows = [jax.tree.map(lambda x, i=i: x[i % len(x)], params["layers"]) for i in range(layers)]
    return params | {"layers": rows}


def inference(job):
    return lambda params, tokens: transformer.loss(job.model, params, tokens)


def crossing():
    """With a third of the weights' size as the budget, little more than the rest should cross."""
    job = Job(**offload.SMALL)
    params = separate(job)
    weights = sum(x.nbytes for x in jax.tree.leaves(params))
    f = devplace.jit(inference(job), max_bytes=weights // 3)
    moved = offload.moved(f.plan(*f.place(params, job.tokens)).main.steps, True)
    return [row("bytes that cross in inference", moved, weights - weights // 3, short_bytes, 1.15)]


def hand():
    """The budget is the peak of the step that `transformer.py` annotates by hand.

    The stand-in is priced as a GPU, where repeating a product is quicker than parking its result.
    It really has the flops and the latency of a CPU, so the second row tells the planner that.
    """
    with devplace.speeds(home_flops=1e11, latency=2e-5):
        told = against_hand("the same, priced as a CPU") if display.is_stand_in() else []
    return against_hand("Adam step, against by hand") + told


def against_hand(name):
    job = Job(**offload.SMALL)
    peer = Trainer(transformer.streamed_step(job.model), job.on(jax.devices("cpu")[0]), job.tokens)
    ours = placed_trainer(job, peer.step.plan(peer.state, peer.tokens).peak_bytes["default"])
    np.testing.assert_allclose(ours.losses, peer.losses, rtol=1e-4)
    times = interleaved({"ours": ours, "peer": peer}, 2.0, 11)
    return [row(name, *(t.median for t in times.values()), short_time, 1.05)]


def link():
    """The link is slowed until moving both ways takes as long as computing does."""
    if not display.is_stand_in():
        return []
    ours = placed_trainer(Job(**WIDE), "100MB")
    steps = ours.step.plan(ours.state, ours.tokens).main.steps
    moved = offload.moved(steps, True) + offload.moved(steps, False)
    computing = interleaved({"": ours}, 2.0, 3)[""].median
    times = interleaved({"slowed": lambda: ours(moved / computing), "free": ours}, 2.0, 5)
    longer = max(computing, times["free"].median)
    return [row("12 MB layers, link slowed", times["slowed"].median, longer, short_time, 1.15)]


def separate_step(job, layers):
    state = transformer.start(separate(job, layers))
    return state, sum(x.nbytes for x in jax.tree.leaves(state[0][0])) * 8 // layers


def first():
    """An Adam step over 48 separate layers, with room for the weights of eight."""
    job = Job(**offload.SMALL)
    (state, max_bytes), tokens = separate_step(job, offload.LAYERS), jnp.asarray(job.tokens)

    def seconds(step, target):
        placed = jax.block_until_ready(devplace.transfer(state, target))
        jax.clear_caches()
        start = time.perf_counter()
        jax.block_until_ready(step(placed, tokens))
        return time.perf_counter() - start

    def refused(*args):
        try:
            budgeted(job.model, "10kB")(*args)
        except devplace.PlacementError:
            return
        raise RuntimeError("10 kB should be too little")

    ours, refusal = seconds(budgeted(job.model, max_bytes), "cpu"), seconds(refused, "cpu")
    peer = seconds(transformer.plain_step(job.model), "default")
    return [
        row("first call, against jax.jit", ours, peer, short_time, 2),
        row("a refusal, against the same", refusal, peer, short_time, 2),
    ]


def planning():
    """Tracing is left out, and the compiling that the plan's peak needs is counted."""
    job, times = Job(**offload.SMALL), []
    for layers in (10 * offload.LAYERS, offload.LAYERS):
        params = jax.eval_shape(lambda x: x, separate(job, layers))
        jax.clear_caches()
        f = devplace.jit(inference(job), max_bytes="14MB")
        f._tracer.trace((params, job.tokens), {})
        start = time.perf_counter()
        f.plan(params, job.tokens)
        times.append(time.perf_counter() - start)
    return [row("planning, ten times the layers", *times, short_time, 12)]


if __name__ == "__main__":
    common.start()
    jax.config.update("jax_default_matmul_precision", "highest")
    if display.is_stand_in():
        standin.link.set_link_speed(
            None
        )  # Executables must know of the link when they are compiled.
    measures = [crossing, hand, link, first, planning]
    rows = [r for f in measures if not sys.argv[1:] or f.__name__ in sys.argv for r in f()]
    common.report(["", "devplace", "peer", "ratio", "at most"], rows, range(1, 5))
    sys.exit(sum("MISSED" in found[-1] for found in rows))
