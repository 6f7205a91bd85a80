"""What devplace hands to CUDA gets through XLA's real compiler. Run it with `make test-h100`.

That compiler aborts on some programs, so each test compiles in a process of its own.
"""

import os
import re
import signal
import subprocess
import sys

import h100
import pytest
from support import TESTS

from devplace._cli import bench
from devplace._cli.workloads import WORKLOADS


def start(function, *args):
    no_core_dump = "import resource; resource.setrlimit(resource.RLIMIT_CORE, (0, 0))"
    code = f"{no_core_dump}; import h100; h100.{function.__name__}(*{args!r})"
    env = {"JAX_PLATFORMS": "cpu", "PYTHONPATH": f"{TESTS.parent}{os.pathsep}{TESTS}"}
    return subprocess.run(
        [sys.executable, "-c", code],
        env=os.environ | env,
        capture_output=True,
        text=True,
        timeout=300,
    )


def output_of(function, *args):
    done = start(function, *args)
    assert done.returncode == 0, f"exit status {done.returncode}\n{done.stdout}\n{done.stderr}"
    return done.stdout


def test_the_demo():
    output_of(h100.the_demo)


@pytest.mark.parametrize("name", h100.BRIDGED)
def test_a_region_under_a_plain_jit(name):
    output_of(h100.bridged, name)


@pytest.mark.parametrize("operation", WORKLOADS)
def test_every_variant_of_bench(operation):
    variants = "accelerator", "placed", "pure_callback", "compute_on"
    want = {f"{mode} {variant}": "compiled" for mode in ("value", "grad") for variant in variants}
    if operation != "scan":
        want |= dict.fromkeys(["value compute_on", "grad compute_on"], "avoided")
    if operation == "sqrtm":
        no_rule = "NotImplementedError: Differentiation rule for 'schur' not implemented"
        want |= {f"grad {variant}": no_rule for variant in variants}
        want["value accelerator"] = "JAX has no schur for this device"
    want["grad pure_callback"] = "pure_callback has no derivative"
    lines = output_of(h100.bench, operation, bench.SHAPES).splitlines()
    assert lines == [f"{name}: {outcome}" for name, outcome in want.items()] * len(bench.SHAPES)


def test_triangle_attention_at_5000_residues_fits_in_24_gb():
    assert re.search(r"jax.jit: \d,\d+ GB", output_of(h100.protein))


def test_compute_on_with_lapack_does_abort():
    """When this fails, XLA has learnt to compile it, and `bench` should time it again."""
    done = start(h100.compute_on_with_lapack)
    assert (done.stdout, done.returncode) == ("foreseen\n", -signal.SIGABRT), done.stderr
