"""Shared by the tests: what XLA compiled, and programs with and without their annotations."""

import collections
import contextlib
import gc
import itertools
import os
import pathlib
import re
import subprocess
import sys
import textwrap
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax._src import compiler
from verify import verify

import devplace
from devplace._compat import arrays, sources
from devplace._run.compile import executables
from devplace._split import split
from devplace._split.cut import allocator

TESTS = pathlib.Path(__file__).parent
X = np.array([0.5, 1.0, 2.0, 3.0], np.float32)
LOG1P, EXPM1, TANH, SVD = (
    "log_plus_one",
    "exponential_minus_one",
    "stablehlo.tanh",
    "gesdd|gesvd|@devplace_svd",
)

RUNNERS = {"eager": lambda f: f, "devplace.jit": devplace.jit, "jax.jit": jax.jit}
everywhere = pytest.mark.parametrize("run", RUNNERS.values(), ids=RUNNERS)
both_jits = pytest.mark.parametrize("jit", [devplace.jit, jax.jit], ids=["devplace.jit", "jax.jit"])

away = devplace.on("cpu")(jnp.log1p)


def each_of(**choices):
    """Parametrize by every combination, the last keyword changing fastest.

    Each keyword is an argument of the test, with a list of values or a dictionary of named ones.
    """
    named = [
        [*c.items()] if isinstance(c, dict) else [(getattr(v, "__name__", str(v)), v) for v in c]
        for c in choices.values()
    ]
    cases = [zip(*picks, strict=True) for picks in itertools.product(*named)]
    cases = [pytest.param(*values, id="-".join(names)) for names, values in cases]
    return pytest.mark.parametrize([*choices], cases)


class unplaced(contextlib.nullcontext):
    """Takes the place of `devplace.on` in a reference program."""

    def __init__(self, *args, **kwargs):
        super().__init__()

    def __call__(self, fun):
        return fun


def verify_every_plan():
    sources.hide(__file__)

    finish = split.finish

    def checked(draft, arguments, donated):
        plan = finish(draft, arguments, donated)
        verify(plan, tuple(donated))
        return plan

    split.finish = checked


def temporaries(compiled):
    """A program's temporaries, less the workspace that cuBLAS gets whatever a product's size."""
    calls = (line for line in compiled.as_text().splitlines() if '"__cublas' in line)
    workspaces = [int(n) for line in calls for n in re.findall(r"s8\[(\d+)\]", line)]
    return compiled.memory_analysis().temp_size_in_bytes - max(workspaces, default=0)


def leave_overheads_out_of_peaks():
    """Have `peak_bytes` count the same arrays on a GPU as on the stand-in.

    A workspace of 32 MiB would dwarf the tests' arrays. `test_allocator.py` checks the whole peak.
    """
    whole = executables.Executable.scratch_bytes

    def scratch_bytes(self):
        on_gpu = self.compiled and self.segment.site.devices[0].device_kind != "cpu"
        return temporaries(self.compiled) if on_gpu else whole(self)

    executables.Executable.scratch_bytes = scratch_bytes
    allocator.of = lambda *_: allocator.Allocator()


def share_executables():
    """Have XLA compile equal modules once. Tests empty JAX's caches, and mostly compile."""
    real, recent = compiler.backend_compile_and_load, collections.OrderedDict()

    def shared(backend, module, devices, options, callbacks=None):
        if callbacks:
            return real(backend, module, devices, options, callbacks)
        # A test may put a compiler of its own in the client's place.
        compile_with = vars(type(backend))["compile_and_load"]
        key = backend, compile_with, str(module), tuple(devices), options.SerializeAsString()
        found = recent.pop(key, None) or real(backend, module, devices, options, callbacks)
        recent[key] = found
        if len(recent) > 1000:
            recent.popitem(last=False)
        return found

    compiler.backend_compile_and_load = shared


class Compilations:
    """The modules that reach XLA, with their devices. This does not rely on devplace's reports."""

    def __enter__(self):
        real = compiler.backend_compile_and_load

        def record(backend, module, devices, *args, **kwargs):
            self.modules.append((set(devices), str(module)))
            return real(backend, module, devices, *args, **kwargs)

        self.forget()
        self._patch = mock.patch.object(compiler, "backend_compile_and_load", record)
        self._patch.start()
        return self

    def __exit__(self, *_):
        self._patch.stop()

    def forget(self):
        jax.clear_caches()
        self.modules = []

    def where(self, pattern):
        return set().union(*(on for on, text in self.modules if re.search(pattern, text)))

    def on_cpu(self, pattern=LOG1P):
        """Whether a pattern was compiled, and for CPU clients alone."""
        found, default = self.where(pattern), jax.devices()[0].client
        return bool(found) and all(d.platform == "cpu" and d.client is not default for d in found)

    def at_home(self, pattern=TANH):
        return self.where(pattern) == {jax.devices()[0]}


def assert_same(got, want, tol=1e-4, floor=1e-7):
    """The same containers, types and values. Only floating-point values may differ, by rounding.

    Weak types are compared where both sides are JAX arrays, since NumPy has none.
    """
    assert jax.tree.structure(got) == jax.tree.structure(want)
    for g, w in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        assert (g.shape, g.dtype) == (w.shape, w.dtype)
        if isinstance(g, jax.Array) and isinstance(w, jax.Array):
            assert jax.typeof(g).weak_type == jax.typeof(w).weak_type, "the weak types differ"
        if jax.dtypes.issubdtype(w.dtype, jax.dtypes.prng_key):
            g, w = jax.random.key_data(g), jax.random.key_data(w)
        if jnp.issubdtype(w.dtype, jnp.inexact):
            g, w = np.asarray(g).astype(complex), np.asarray(w).astype(complex)
            scale = np.abs(w[np.isfinite(w)]).max(initial=0)
            np.testing.assert_allclose(g, w, rtol=tol, atol=tol * scale + floor)
        elif w.dtype != jax.dtypes.float0:
            np.testing.assert_array_equal(np.asarray(g), np.asarray(w))


def by_lapack(f, *args):
    """What a plain `jax.jit` gives on a CPU, on one thread.

    With a pool of threads, JAX 0.10.2 can deadlock on two batched decompositions in one program.
    """
    with jax.default_device(arrays.private_cpu(one_thread=True)):
        return jax.jit(f)(*jax.tree.map(np.asarray, args))


def check(program, run, xla, *args, pattern=LOG1P, tol=1e-4):
    """`program(on)` gives the unannotated answer, with `pattern` compiled for the CPU alone.

    Any `tanh` that the unannotated program needs must have been compiled for home alone.
    """
    args = jax.tree.map(jnp.asarray, args or (X,))
    got = run(program(devplace.on))(*args)
    assert xla.on_cpu(pattern)
    has_tanh, reference = xla.where(TANH), jax.jit(program(unplaced))
    assert has_tanh <= {jax.devices()[0]}
    assert has_tanh or TANH not in reference.lower(*args).as_text()
    assert_same(got, reference(*args), tol)
    return got


def total(f):
    return lambda *args: sum(y.sum() for y in jax.tree.leaves(f(*args)))


def normal(*shape, seed=0):
    return jnp.asarray(np.random.default_rng(seed).normal(size=shape), jnp.float32)


def callbacks(f, *args):
    return len(re.findall(r"custom_call @\w*callback", jax.jit(f).lower(*args).as_text()))


def live_bytes(backend=None):
    gc.collect()
    backends = [backend] if backend else [None, "cpu"]
    return sum(x.nbytes for name in backends for x in jax.live_arrays(name))


def refused(pattern):
    """A `PlacementError` that names a line of the tests."""
    return pytest.raises(devplace.PlacementError, match=rf"(?s)test_\w+\.py:\d+: .*{pattern}")


def python(code, *args, timeout=100):
    """What a program prints in a new process, which can import the tests' modules."""
    paths = [str(TESTS.parent), str(TESTS), os.environ.get("PYTHONPATH")]
    done = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(code), *args],
        capture_output=True,
        text=True,
        timeout=timeout,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, paths))},
    )
    assert done.returncode == 0, f"exit status {done.returncode}\n{done.stderr}"
    return done.stdout


def in_child(function, *args, timeout=100):
    """Call a test module's function in a new process, so that a hang or an abort is a failure.

    It has the same devices as the tests. The arguments are passed by their `repr`.
    """
    module, name = function.__module__, function.__name__
    return python(f"import conftest, {module}; {module}.{name}(*{args!r})", timeout=timeout)
