"""`--hypothesis-profile thorough` runs 250 programs; `--hypothesis-seed` picks others."""

import dataclasses
import re
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import programs
import pytest
from hypothesis import given, reject
from support import Compilations, assert_same

import devplace
from devplace._compat.arrays import private_cpu
from devplace._run.move import copies
from devplace._split.memory import beside

JAX_REFUSES = (
    "forward-mode autodiff .jvp. to a custom_vjp"
    "|Tracer has no attribute accum"  # A Ref in a transposed program.
    "|safe_zip"  # Lowering an effect in a loop with pinned memory, or in a custom_jvp.
    "|Expected cotangent type"  # Pinned memory in a branch under vmap, or a scan of no trips.
)
"""What JAX cannot do even without annotations."""


def within_a_budget(case, targets, effects, args):
    """A budget may be too small. The refusal must then name one that does, for that program."""
    for _ in range(4):  # A derivative around the jit runs several programs.
        try:
            f = case.function(targets, effects)
            if case.budgeted:  # The second call finds the copies that the first has left at home.
                jax.block_until_ready(f(*map(jnp.array, args)))
                jax.effects_barrier()
                effects.clear()
            return f(*map(jnp.array, args))
        except devplace.PlacementError as refusal:
            enough = re.search(r'(?s)does not fit.*max_bytes="(.*?)"', str(refusal))
            if not enough or enough[1] == case.max_bytes:
                raise
        case = dataclasses.replace(case, max_bytes=enough[1])
        jax.effects_barrier()
        effects.clear()
    raise AssertionError(f"max_bytes={case.max_bytes} is still refused")


@pytest.mark.filterwarnings("ignore:Some donated buffers")
@given(programs.cases())
def test_a_random_program_is_unchanged_but_for_where_it_runs(case):
    args = jnp.array([0.3, -0.7, 1.1]), jnp.array([2, 1, 3])
    wanted_effects, effects = [], []
    try:
        with jax.default_device(private_cpu(one_thread=True)):  # As in `by_lapack`.
            on_host = [*map(np.asarray, args)]
            reference = jax.jit(case.function(None, wanted_effects)).lower(*on_host).compile()
            want = jax.block_until_ready(reference(*on_host))
    except (AttributeError, NotImplementedError, TypeError, ValueError) as failure:
        # Any other error is a fault of the generator, which would leave its cases untried.
        if not re.search(JAX_REFUSES, str(failure)):
            raise
        reject()

    # A callback cannot reach a second accelerator.
    has_second = jax.device_count() > 1 and case.way == "devplace.jit"
    third = jax.devices()[1] if has_second else jax.devices("cpu")[1]
    targets = jax.devices()[0], jax.devices("cpu")[0], third
    speeds = dict(link=1e7, latency=1e-6, cpu_flops=1e12) if case.is_beside else {}
    with Compilations() as xla, devplace.speeds(**speeds):
        got = jax.block_until_ready(within_a_budget(case, targets, effects, args))
    jax.effects_barrier()

    assert_same(got, want, tol=1e-3, floor=1e-4)
    assert effects == wanted_effects
    for pattern, target in zip(programs.PATTERNS, targets, strict=True):
        # A marker may be dead code. One that survives XLA's optimizations must have run somewhere.
        if re.search(rf" {pattern.removeprefix('stablehlo.')}\(", reference.as_text()):
            assert xla.where(pattern)
        allowed = {target}
        if case.is_beside and target == targets[0]:
            allowed.add(targets[1])  # Small work at home may go along with the product.
        if target in jax.devices("cpu"):
            allowed.add(private_cpu(one_thread=True))  # The guard against deadlock.
            allowed.update([private_cpu()] * (case.way != "devplace.jit"))
        assert xla.where(pattern) <= allowed


@pytest.mark.parametrize(
    "name, module, function", [("list", copies, "_upload"), ("beside", beside.Beside, "ends")]
)
def test_the_large_operations_reach_their_features(name, module, function):
    block = [("operation", name, 0, 1)]
    case = programs.Case(block, [], "devplace.jit", [], budgeted="jit", is_beside=name == "beside")
    with mock.patch.object(
        module, function, autospec=True, side_effect=vars(module)[function]
    ) as spy:
        test_a_random_program_is_unchanged_but_for_where_it_runs.hypothesis.inner_test(case)
    assert spy.called
