"""The chooser, against trying every answer."""

import itertools
import random

import pytest

from devplace._keep.chooser import LAST_RESORT, Options, Step, Way, choose


def random_options(draw):
    options = []
    for value in range(9):
        operands = draw.sample(range(value), min(value, draw.randint(0, 2)))
        again = Step(value, operands, draw.randint(0, 15) * 1e-6) if draw.random() < 0.8 else None
        options.append(Options(draw.randint(0, 50) * 1e-6, again))
    return options


def price(needed, options, repeated):
    """What it costs to make these values again where they are used, and to keep the others."""
    total, used = 0, set(needed)
    for value in reversed(range(len(options))):
        keep, step = options[value]
        if value in used and value in repeated and step:
            total += step.seconds
            used.update(step.operands)
        elif value in used:
            total += keep
    return total


@pytest.mark.parametrize("seed", range(10))
def test_no_answer_is_cheaper(seed):
    options, needed = random_options(random.Random(seed)), [5, 7, 8]
    ways = choose(needed, options.__getitem__)
    ours = price(needed, options, {v for v, way in ways.items() if way is Way.AGAIN})
    subsets = (s for n in range(10) for s in itertools.combinations(range(9), n))
    assert ours == pytest.approx(min(price(needed, options, s) for s in subsets), abs=1e-10)


def test_a_step_is_paid_for_once():
    halves = Options(6, Step("split", [], 10))
    assert choose("a", lambda _: halves) == {"a": Way.KEEP}
    assert choose("ab", lambda _: halves) == {"a": Way.AGAIN, "b": Way.AGAIN}


def test_a_last_resort_outweighs_hours():
    options = {"x": Options(1e4), "y": Options(LAST_RESORT, Step("f", "x"))}
    assert choose("y", options.get) == {"x": Way.KEEP, "y": Way.AGAIN}
