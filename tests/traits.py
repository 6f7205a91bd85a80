"""Make a stand-in and print what it does as JSON, for `test_standin.py`."""

import json
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import devplace
from devplace._compat import standin

HOST = np.ones(1024, np.float32)


def outcome(action, *args, **kwargs):
    try:
        jax.block_until_ready(action(*args, **kwargs))
    except Exception as failure:
        return f"{type(failure).__name__}: {failure}"
    return "ok"


def cpu():
    return jax.devices("cpu")[0]


def names():
    exported = jax.export.export(jax.jit(jnp.sin))(HOST).platforms
    return [jax.devices()[0].platform, jax.default_backend(), cpu().platform, *exported]


def is_ready_after_launch():
    f = jax.jit(lambda x: lax.fori_loop(0, 20_000, lambda _, c: jnp.tanh(c) + 1, x))
    x = f(HOST).block_until_ready()
    return f(x).is_ready()


def products():
    """Whether each product loses a bit that float32 has and TF32 lacks."""
    x, one = np.full((2, 2), 1 + 2**-14, np.float32), np.eye(2, dtype=np.float32)
    found = {
        "default": jnp.matmul(x, one),
        "named default": jnp.matmul(x, one, precision="default"),
        "convolution": lax.conv(x[None], one[..., None], (1,), "VALID"),
        "highest": jnp.matmul(x, one, precision="highest"),
        "cpu": jnp.matmul(jax.device_put(x, cpu()), one),
    }
    with jax.enable_x64():
        found["float64"] = jnp.matmul(x.astype(np.float64), one.astype(np.float64))
    return {name: bool((np.asarray(y) == 1).all()) for name, y in found.items()}


def reads():
    def read(x):
        with standin.link.recorded_reads() as recorded:
            is_view = np.asarray(x).ctypes.data == x.unsafe_buffer_pointer()
        return {"is_view": is_view, "reads": recorded}

    x = jnp.asarray(HOST) + 1
    pinned = jax.device_put(x + 1, x.sharding.with_memory_kind("pinned_host"))
    return {
        "device": read(x),
        "pinned_host": read(pinned),
        "cpu": read(jax.device_put(HOST, cpu())),
    }


def in_callback():
    home, f = jax.devices()[0], jax.jit(lambda x: x + 1)
    x = f(f(jax.device_put(HOST, home)))  # The next call would take JAX's fast path.
    actions = {
        "launch": lambda: f(x),
        "read": lambda: np.asarray(x),
        "upload": lambda: jax.device_put(HOST, home),
        "cpu": lambda: f(jax.device_put(HOST, cpu())),
    }
    found = {}

    def callback(y):
        found.update({name: outcome(action) for name, action in actions.items()})
        return y

    jax.jit(lambda y: jax.pure_callback(callback, y, y))(x).block_until_ready()
    f(x)  # Afterwards it is allowed again.
    return found


def crossings():
    """The seconds slept by each action's third run, on a link that carries one array a second."""
    x, on_cpu = jnp.asarray(HOST), jax.device_put(HOST, cpu())
    standin.link.set_link_speed(HOST.nbytes)
    clock = [0.0]
    with (
        mock.patch("time.sleep", side_effect=clock.append) as sleep,
        mock.patch("time.perf_counter", lambda: sum(clock)),
    ):
        f = jax.jit(lambda x: x * 2)
        compiled = f.lower(x).compile()
        calls_back = jax.jit(lambda x: jax.pure_callback(lambda y: y, x, x))
        actions = {
            "device_get": lambda: jax.device_get(f(x)),
            "device_put": lambda: jax.device_put(HOST),
            "from the cpu": lambda: jax.device_put(on_cpu, x.device),
            "resident argument": lambda: (f(x), compiled(x)),
            "numpy argument": lambda: f(HOST),
            "numpy argument, compiled": lambda: compiled(HOST),
            "cpu alone": lambda: jax.device_get(f(on_cpu)),
            "callback": lambda: calls_back(x),
        }
        found = {}
        for name, action in actions.items():
            for _ in range(3):
                sleep.reset_mock()
                jax.block_until_ready(action())
            found[name] = sum(call.args[0] for call in sleep.call_args_list)
    standin.link.set_link_speed(None)
    return found


def programs():
    """The stage at which each program fails, and how."""

    def attempt(f):
        traced = jax.jit(f).trace(np.eye(3, dtype=np.float32))
        if (how := outcome(traced.lower)) != "ok":
            return "lower", how
        how = outcome(traced.lower().compile)
        return "none" if how == "ok" else "compile", how

    functions = {
        "float32": lambda x: jnp.sort(x @ x) + jax.random.normal(jax.random.key(0), (), x.dtype),
        "float64": lambda x: jnp.sin(x.astype(np.float64)).astype(x.dtype),
        "complex": lambda x: jnp.fft.fft(x).real,
        "solve": lambda x: jnp.linalg.solve(x, x),
        "callback": lambda x: jax.pure_callback(np.sin, x, x),
        "print": lambda x: jax.debug.print("{}", x),
    } | {name: getattr(jnp.linalg, name) for name in ("svd", "eigh", "cholesky", "qr")}
    found = {name: attempt(f) for name, f in functions.items()}
    with jax.enable_x64():
        return found | {"float64": attempt(functions["float64"])}


def wide_uploads():
    with jax.enable_x64():
        arrays = [np.ones(3, np.float64), np.ones(3, np.complex64)]
        arrays += [jax.device_put(x, cpu()) for x in arrays]
        return [outcome(jax.device_put, x, jax.devices()[0]) for x in arrays]


def wide_on_cpu():
    with jax.enable_x64():
        return outcome(jnp.linalg.svd, jax.device_put(np.eye(3, dtype=np.complex128), cpu()))


def late():
    from jax.experimental import sparse
    from jax.extend.core import Primitive
    from jax.interpreters import mlir

    def by_callback(ctx, x):
        rest = None, [x], ctx.avals_in, ctx.avals_out
        return mlir.emit_python_callback(ctx, lambda x: [x + x], *rest, has_side_effect=False)[0]

    twice = Primitive("twice")
    twice.def_abstract_eval(lambda x: x)
    mlir.register_lowering(twice, by_callback, cacheable=False)
    diagonal = np.float32([2, 2]), np.int32([0, 1]), np.int32([0, 1, 2])
    return {
        "by name": devplace.transfer(1.0, "cuda").device == jax.devices("cuda")[0],
        "spsolve": sparse.linalg.spsolve(*diagonal, np.ones(2, np.float32)).tolist(),
        "callback": float(jax.jit(twice.bind)(np.float32(2))),
    }


def again():
    simulate = devplace.testing.simulate_accelerator
    return [outcome(simulate, like=like) for like in (None, "cuda", "metal")]


def main(like):
    devplace.testing.simulate_accelerator(like=like or None)
    checks = {
        "": [products, reads, in_callback],
        "cuda": [products, reads, in_callback, is_ready_after_launch, crossings, late],
        "metal": [programs, wide_uploads, wide_on_cpu],
    }[like]
    print(json.dumps({check.__name__: check() for check in [names, *checks, again]}))
