"""A 48-layer transformer's Adam step, with its state and activations on the CPU.

    python benchmarks/offload.py             # losses, memory and time; about two minutes
    python benchmarks/offload.py --no-time   # losses and memory
    python benchmarks/offload.py --large     # 600 million weights, for a real GPU
    python benchmarks/offload.py --h100      # the peaks that XLA's H100 compiler gives

The exit status is the number of limits that were missed.
"""

import argparse
import pathlib
import sys
from unittest import mock

import common
import jax
import jax.numpy as jnp
import numpy as np
import transformer

from devplace._compat import arrays, jits, standin
from devplace._format.words import short_bytes
from devplace._report import display
from devplace._report.stopwatch import interleaved, short_time
from devplace._split.cut.steps import Move, Repeat

LAYERS, STEPS = 48, 3
SMALL = dict(width=192, vocabulary=1024, batch=2, length=64)
LARGE = dict(width=1024, vocabulary=8192, batch=4, length=512)
MOST_MEMORY, MOST_TIME = 0.1, 1.25


class Job:
    def __init__(self, width, vocabulary, batch, length):
        self.model = transformer.Model(heads=width // 64, parts=2)
        self.state = transformer.start(transformer.initial(LAYERS, width, vocabulary, length))
        tokens = np.random.default_rng(1).integers(vocabulary, size=(batch, length + 1))
        self.tokens = tokens.astype(np.int32)

    def on(self, where):
        """A fresh copy of the state, which a step may donate."""
        return jax.device_put(jax.tree.map(np.copy, self.state), where)

    def types(self, sharding):
        return jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), self.state
        )


class Trainer:
    """A step and its state. A call takes one step, at the link speed given."""

    def __init__(self, step, state, tokens):
        self.step, self.tokens = step, jnp.asarray(tokens)
        self.state, self.losses = transformer.train(step, state, [tokens] * STEPS)

    def __call__(self, speed=None):
        if display.is_stand_in():
            standin.link.set_link_speed(speed)
        self.state, value = self.step(self.state, self.tokens)
        return jax.block_until_ready((self.state, value))[1]


def row(what, ours, peer, show, limit=None):
    late = limit is not None and ours / peer > limit
    verdict = "" if limit is None else f"{limit:g}" + " MISSED" * late
    return [what, show(ours), show(peer), f"{ours / peer:.3f}", verdict]


def offloaded_by_jax(job, home):
    """A trainer that uses `pinned_host` memory, or None where JAX cannot run that."""
    pinned = arrays.sharding_on(home).with_memory_kind("pinned_host")
    try:
        return Trainer(transformer.pinned_step(job.model, pinned), job.on(pinned), job.tokens)
    except (jax.errors.JaxRuntimeError, NotImplementedError) as failure:
        print(f"JAX's pinned_host offloading does not run here: {str(failure).splitlines()[0]}\n")
        return None


def running(job, timed):
    common.start()
    if display.is_stand_in():
        standin.link.set_link_speed(
            None
        )  # Executables must know of the link when they are compiled.
    home, cpu, rows = jax.devices()[0], jax.devices("cpu")[0], []
    # An allocator's peak never falls, so the step that holds the least goes first.
    ours = Trainer(transformer.streamed_step(job.model), job.on(cpu), job.tokens)
    held = transformer.measured_peak()
    plain = Trainer(transformer.plain_step(job.model), job.on(home), job.tokens)
    if held is not None:
        peer = transformer.measured_peak()
        rows.append(row("memory, by the allocator", held, peer, short_bytes, MOST_MEMORY))
    plan = ours.step.plan(ours.state, ours.tokens)
    peer = transformer.compiled_peak(plain.step, plain.state, plain.tokens)
    rows.append(row("memory, as compiled", plan.peak_bytes[home], peer, short_bytes, MOST_MEMORY))

    trainers = {"devplace": ours, "plain": plain, "pinned_host": offloaded_by_jax(job, home)}
    trainers = {name: trainer for name, trainer in trainers.items() if trainer}
    for name, trainer in trainers.items():
        print(f"losses, {name + ':':<13}" + "  ".join(f"{x:.5f}" for x in trainer.losses))
        np.testing.assert_allclose(trainer.losses, plain.losses, rtol=1e-4)
    up, down = moved(plan.main.steps, True), moved(plan.main.steps, False)
    print(f"\nA step fetches {short_bytes(up)} and sends back {short_bytes(down)}.\n")
    return rows + (timing(trainers, up, down) if timed else [])


def moved(steps, fetching):
    """The bytes that some steps of a plan fetch from the CPU, or else send to it."""
    total = 0
    for step in steps:
        hops = step.transfers if isinstance(step, Move) else ()
        total += sum(t.nbytes for t in hops if t.crosses and t.end.is_cpu != fetching)
        total += step.length * moved(step.body.steps, fetching) if isinstance(step, Repeat) else 0
    return total


def timing(trainers, up, down):
    ours, calls = trainers["devplace"], dict(trainers)
    computing = interleaved({"": ours}, 2.0, 7)[""].median
    # In the first case moving takes as long as computing. The second is harder: the link's two
    # directions can be busy at once, and the busier one alone takes that long.
    slowed = {"both ways together": up + down, "the busier way alone": max(up, down)}
    slowed = slowed if display.is_stand_in() else {}
    calls |= {name: lambda n=nbytes: ours(n / computing) for name, nbytes in slowed.items()}
    times = interleaved(calls, 2.0, 11)
    median = {name: found.median for name, found in times.items()}
    rows = [
        row(f"time, against {name}", median["devplace"], median[name], short_time)
        for name in trainers
        if name != "devplace"
    ]
    longer = max(computing, median["devplace"])
    return rows + [
        row(f"time, with {name} as slow as the work", median[name], longer, short_time, limit)
        for name, limit in zip(slowed, [MOST_TIME, None], strict=False)
    ]


def compiling_for_h100(job):
    """This needs JAX's CUDA plugin, but no GPU."""
    jax.config.update("jax_platforms", "cpu")
    sys.path.insert(0, str(pathlib.Path(__file__).parents[1] / "tests"))
    import h100

    gpu, cpu = arrays.sharding_on(h100.device()), arrays.sharding_on(jax.devices("cpu")[0])
    tokens, pinned = (
        h100.operand(*job.tokens.shape, dtype="int32"),
        gpu.with_memory_kind("pinned_host"),
    )
    # A described device cannot be called, so the segments get no fast path for calls.
    with jax.default_device(h100.device()), mock.patch.object(jits, "direct_call"):
        plan = transformer.streamed_step(job.model).plan(job.types(cpu), tokens)
        ours = plan.peak_bytes[h100.device()]
    plain = transformer.compiled_peak(transformer.plain_step(job.model), job.types(gpu), tokens)
    step = transformer.pinned_step(job.model, pinned)
    offloaded = transformer.compiled_peak(step, job.types(pinned), tokens)
    return [
        row("H100 memory, against plain", ours, plain, short_bytes, MOST_MEMORY),
        row("H100 memory, against pinned_host", ours, offloaded, short_bytes),
    ]


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    for flag in ("--no-time", "--large", "--h100"):
        parser.add_argument(flag, action="store_true")
    options = parser.parse_args()
    jax.config.update("jax_default_matmul_precision", "highest")
    job = Job(**(LARGE if options.large else SMALL))
    rows = compiling_for_h100(job) if options.h100 else running(job, not options.no_time)
    common.report(["", "devplace", "peer", "ratio", "at most"], rows, range(1, 5))
    return sum("MISSED" in found[-1] for found in rows)


if __name__ == "__main__":
    sys.exit(main())
