"""The random programs again, with lanes and streaming switched on for their tiny arrays."""

import contextlib
import dataclasses
import sys
from unittest import mock

import jax
import programs
import pytest
import test_random_programs as plain
from hypothesis import given
from hypothesis import strategies as st

from devplace._run.execute import lanes
from devplace._split.place import views
from devplace._split.tune import fold, overlap, recompute


def noted(labels, owner, name, label):
    """A change that adds `label` to `labels` when a function is called, on whatever thread."""
    function = getattr(owner, name)
    return owner, name, lambda *args: (labels.add(label), function(*args))[1]


@pytest.fixture
def as_if_large():
    """Switches the mechanisms on, and yields the set that collects the names of those used."""
    used = set()
    ours = [module for name, module in sys.modules.items() if name.startswith("devplace.")]
    changes = [(module, "LARGE_BYTES", 1) for module in ours if "LARGE_BYTES" in vars(module)]
    takers = (module for module in ours if "queues_copies" in vars(module))
    changes += [(module, "queues_copies", lambda site: not site.is_cpu) for module in takers]
    changes += [(recompute, "_WORTHWHILE_BYTES", 0)]
    changes += [(overlap, "_gain", lambda body, trips: 1), (overlap, "_HAND_OFF_SECONDS", 0)]
    changes += [
        noted(used, lanes.Lanes, "__enter__", "runs on lanes"),
        noted(used, views, "_slicer", "streams"),
        noted(used, fold.Loop, "carrying", "updates in the backward loop"),
    ]
    with contextlib.ExitStack() as stack:
        for change in changes:
            stack.enter_context(mock.patch.object(*change))
        stack.callback(jax.clear_caches)
        jax.clear_caches()
        yield used


BATCH = st.tuples(st.just("block"), st.just(1), st.just([("operation", "batch", 0, 1)]))
STREAM = st.tuples(st.just("streamed"), st.booleans(), programs.blocks(0))
CASES = programs.cases(
    depth=2, transformations=2, extra=st.lists(BATCH | STREAM, min_size=1, max_size=1)
).filter(
    lambda case: len(str(case.block)) < 300  # A few huge ones would take most of the time.
)


def run(case):
    plain.test_a_random_program_is_unchanged_but_for_where_it_runs.hypothesis.inner_test(case)


@pytest.mark.parametrize(
    "block, mechanisms",
    [
        ([("block", 1, [("operation", "batch", 0, 1)])], {"runs on lanes"}),
        ([("streamed", False, [])], {"streams", "updates in the backward loop"}),
    ],
    ids=["batch", "stream"],
)
def test_the_mechanisms_are_switched_on(as_if_large, block, mechanisms):
    run(programs.Case(block, [], "devplace.jit", []))
    assert as_if_large >= mechanisms


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Some donated buffers")
def test_a_random_program_is_unchanged_when_all_of_it_counts_as_large(as_if_large):
    reached = set()

    @given(CASES.map(lambda case: dataclasses.replace(case, way="devplace.jit")))
    def check(case):
        as_if_large.clear()
        run(case)
        reached.update(as_if_large)

    check()
    assert reached >= {"runs on lanes", "streams"}
