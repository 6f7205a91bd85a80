"""The chooser, against trying every answer."""

import itertools
import random

import pytest

from devplace._keep.chooser import LAST_RESORT, Cost, Options, Prices, Step, Way, choose


def random_options(draw):
    options = []
    for value in range(9):
        operands = draw.sample(range(value), min(value, draw.randint(0, 2)))
        step = Step(value, operands, Cost(moved=draw.randint(0, 50), flops=draw.randint(0, 10**5)))
        again = step if draw.random() < 0.8 else None
        park = Cost(moved=draw.randint(0, 900)) if draw.random() < 0.3 else None
        options.append(Options(Cost(held=draw.randint(0, 50)), again, park))
    return options


def price(needed, options, repeated):
    """What it costs to make these values again where they are used, and to keep or park others."""
    total, used = 0, set(needed)
    for value in reversed(range(len(options))):
        keep, step, park = options[value]
        if value in used and value in repeated and step:
            total += Prices().of(step.cost)
            used.update(step.operands)
        elif value in used:
            total += min(Prices().of(keep), Prices().of(park))
    return total


@pytest.mark.parametrize("seed", range(10))
def test_no_answer_is_cheaper(seed):
    options, needed = random_options(random.Random(seed)), [5, 7, 8]
    ways = choose(needed, options.__getitem__)
    ours = price(needed, options, {v for v, way in ways.items() if way is Way.AGAIN})
    subsets = (s for n in range(10) for s in itertools.combinations(range(9), n))
    assert ours == pytest.approx(min(price(needed, options, s) for s in subsets), abs=1e-4)


def test_a_dearer_byte_turns_keeping_into_parking():
    options = Options(Cost(held=100), park=Cost(moved=200))
    ways = [choose("x", lambda _: options, Prices(held, moved=1))["x"] for held in (1, 3)]
    assert ways == [Way.KEEP, Way.PARK]


def test_a_step_is_paid_for_once():
    halves = Options(Cost(held=6), Step("split", [], Cost(held=10)))
    assert choose("a", lambda _: halves) == {"a": Way.KEEP}
    assert choose("ab", lambda _: halves) == {"a": Way.AGAIN, "b": Way.AGAIN}


def test_a_last_resort_outweighs_terabytes():
    options = {"x": Options(Cost(held=1e13)), "y": Options(LAST_RESORT, Step("f", "x"))}
    assert choose("y", options.get) == {"x": Way.KEEP, "y": Way.AGAIN}
