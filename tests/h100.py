"""XLA's compiler for an NVIDIA H100, on a machine with no GPU. It compiles, and cannot run.

JAX's CUDA plugin can compile for a described device, and carries descriptions of common ones. The
functions at the end are the programs of `test_h100.py`, which calls each in a process of its own.
"""

import functools
import importlib.resources
import itertools
import mmap
import re
from unittest import mock

import jax
import jax.numpy as jnp
from jax import lax
from jax._src import compiler
from jax._src.interpreters import mlir
from jax._src.lib import cuda_versions, xla_client
from jax.experimental import io_callback, topologies

import devplace
from devplace._cli import demo, measure
from devplace._cli.workloads import WORKLOADS
from devplace._compat import arrays, jits
from devplace._run.compile import executables
from devplace._run.compile.executables import Options
from devplace._split.cut.steps import Run, walk

away = devplace.on("cpu")


def description():
    """The H100's description, which is text inside the plugin's library."""
    library = importlib.resources.files("jax_plugins.xla_cuda13") / "xla_cuda_plugin.so"
    with library.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        name = re.search(rb'device_description_str: "NVIDIA H100 80GB HBM3"\n', data)
        return data[data.rfind(b"gpu_device_info {", 0, name.start()) : name.end()].decode()


@functools.cache
def device():
    """An H100, whose client is given what it lacks to pass for a real one while compiling."""
    jax.devices()  # Plugins are loaded with the first backend.
    topology = topologies.get_topology_desc(
        "", "cuda", target_config=description(), topology="1x1x1"
    )
    (h100,) = topology.devices

    def unless_ours(owner, name, is_ours, ours):
        real = getattr(owner, name)

        def either(first, *args, **kwargs):
            return ours(real, first, *args) if is_ours(first) else real(first, *args, **kwargs)

        setattr(owner, name, either)

    def is_client(client):
        return client is h100.client

    unless_ours(xla_client.Client, "local_devices", is_client, lambda *_: [h100])
    unless_ours(
        mlir.ModuleContext, "get_backend", lambda c: is_client(c.backend), lambda *_: h100.client
    )
    # The calls to Python compile, but the client has nowhere to keep the functions.
    unless_ours(
        compiler, "backend_compile_and_load", is_client, lambda real, *args: real(*args[:4], ())
    )
    # Lowering `eig` asks cuSOLVER for its version. It is not installed; CUDA 13 comes with 12.
    cuda_versions.cusolver_get_version = lambda: 12000
    return h100


def operand(*shape, dtype="float32"):
    return jax.ShapeDtypeStruct(shape, dtype, sharding=arrays.sharding_on(device()))


def compile_whole(f, x):
    """The optimized program of a `jax.jit`."""
    return f.lower(x).compile().as_text()


def compile_segments(f, x):
    """The optimized programs of the segments that a `devplace.jit` has on the H100."""
    with jax.default_device(device()):
        plan = f.plan(jax.ShapeDtypeStruct(x.shape, x.dtype))
    steps = walk([*plan.setup.steps, *plan.main.steps])
    ours = [step for step in steps if isinstance(step, Run) and step.segment.device == device()]
    lowered = [part for step in ours for part in executables.executable(step, Options()).lower()]
    return [part.compile().as_text() for part in lowered]


def count_callbacks(text):
    return len(re.findall(r'custom_call_target="xla_ffi_python_gpu_callback"', text))


def has_solver(text):
    """Whether a program calls NVIDIA's or LAPACK's decompositions."""
    return bool(re.search(r'custom_call_target="(cusolver|cuhybrid|lapack)_', text))


def the_demo():
    x, placed = operand(*demo.SHAPE), demo.gradient(away(jnp.linalg.pinv))
    assert has_solver(compile_whole(jax.jit(demo.gradient(jnp.linalg.pinv)), x))
    segments = compile_segments(devplace.jit(placed), x)
    assert len(segments) == 3
    assert not any(has_solver(text) or count_callbacks(text) for text in segments)
    bridged = compile_whole(jax.jit(placed), x)
    assert count_callbacks(bridged) == 2 and not has_solver(bridged)


def _step(x):
    return jnp.tanh(away(jnp.linalg.inv)(x))


def _scan(x):
    return lax.scan(lambda carry, _: (_step(carry), None), x, length=5)[0]


def _ordered_effects(x):
    jax.debug.print("before {}", x[0, 0], ordered=True)
    with away:
        y = jnp.linalg.inv(x)
        jax.debug.print("inside {}", y[0, 0], ordered=True)
    return io_callback(lambda z: z, x, jnp.tanh(y), ordered=True)


BRIDGED = {
    "scan": (_scan, 1),
    "gradient of scan": (jax.grad(lambda x: _scan(x).sum()), 2),
    "while": (lambda x: lax.while_loop(lambda c: c[0, 0] > 0, _step, x), 1),
    "cond": (lambda x: lax.cond(x[0, 0] > 0, _step, jnp.sin, x), 1),
    "ordered effects": (_ordered_effects, 3),
    "nojit": (lambda x: jnp.tanh(devplace.nojit(abs, result=lambda y: y)(x)), 1),
}
"""Programs for a plain `jax.jit`, each with the fewest callbacks that it can have."""


def bridged(name):
    program, callbacks = BRIDGED[name]
    text = compile_whole(jax.jit(program), operand(8, 8))
    assert count_callbacks(text) >= callbacks and not has_solver(text)


def bench(operation, shapes):
    """Compile what `devplace bench` would for one operation, and print how each variant fared."""
    workload = WORKLOADS[operation]
    for shape, mode in itertools.product(shapes, ("value", "grad")):
        x = operand(*workload.shape_for(shape))
        for variant in (variant for variant in measure.VARIANTS if variant != "cpu"):
            f, outcome = measure.jitted(variant, workload, mode), "compiled"
            try:
                if measure.would_abort(variant, f, x):
                    outcome = "avoided"
                elif variant == "placed":
                    segments = compile_segments(f, x)
                    assert segments and not any(map(has_solver, segments))
                else:
                    compile_whole(f, x)
            except (NotImplementedError, ValueError) as failure:
                outcome = measure.reason(failure)
            print(f"{mode} {variant}: {outcome}", flush=True)


def compute_on_with_lapack():
    f, x = measure.jitted("compute_on", WORKLOADS["cholesky"], "value"), operand(4, 4)
    print("foreseen" if measure.would_abort("compute_on", f, x) else "unforeseen", flush=True)
    compile_whole(f, x)


def triangle_attention(pairs, weights):
    """A block of it around each starting node, as in protein folding."""
    z = jax.nn.standardize(pairs)
    q, k, v, gate = (jnp.einsum("ijc,chd->ijhd", z, w) for w in weights["qkvg"])
    scores = jnp.einsum("ijhd,ikhd->ihjk", q, k) / q.shape[-1] ** 0.5
    scores += jnp.einsum("jkc,ch->hjk", z, weights["bias"])
    mixed = jax.nn.sigmoid(gate) * jnp.einsum("ihjk,ikhd->ijhd", jax.nn.softmax(scores), v)
    return pairs + jnp.einsum("ijhd,hdc->ijc", mixed, weights["out"])


def protein(residues=5000, dtype="bfloat16"):
    """Print the peak of a plan within 24 GB, and what `jax.jit` would hold."""
    shape = functools.partial(jax.ShapeDtypeStruct, dtype=dtype)
    weights = {
        "qkvg": [shape((128, 4, 32))] * 4,
        "bias": shape((128, 4)),
        "out": shape((4, 32, 128)),
    }
    args = shape((residues, residues, 128)), weights
    # An executable of this client cannot be made ready for calls.
    with jax.default_device(device()), mock.patch.object(jits, "direct_call", lambda f: f):
        plan = devplace.jit(triangle_attention, max_bytes="24GB").plan(*args)
        peak, data = plan.peak_bytes[device()], plan.to_dict()
    print(f"devplace: {peak / 1e9:.1f} GB", data["tiles"], data["traffic"], flush=True)
    assert data["tiles"] and peak <= 24e9 and not data["traffic"]["from_home"]
    operands = jax.tree.map(lambda x: operand(*x.shape, dtype=x.dtype), args)
    sizes = jax.jit(triangle_attention).lower(*operands).compile().memory_analysis()
    held = sizes.argument_size_in_bytes + sizes.output_size_in_bytes + sizes.temp_size_in_bytes
    print(f"jax.jit: {held / 1e9:,.0f} GB")
