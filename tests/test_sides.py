import itertools
import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from devplace._core.sides import Array, away

TIME = st.integers(0, 9).map(lambda n: n * 1e-6)
PAIR = st.tuples(TIME, TIME) | st.sampled_from([(0, math.inf), (math.inf, 0)])


@st.composite
def problems(draw):
    seconds = draw(st.lists(PAIR, min_size=1, max_size=6))
    users = st.frozensets(st.sampled_from(range(len(seconds))), max_size=4)
    return seconds, draw(st.lists(st.builds(Array, users, TIME), max_size=6))


def total(seconds, arrays, sides):
    crossing = (array.seconds for array in arrays if len({sides[i] for i in array.users}) > 1)
    return sum(pair[side] for pair, side in zip(seconds, sides, strict=True)) + sum(crossing)


@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(problems())
def test_the_choice_is_that_of_brute_force(problem):
    least = min(
        total(*problem, sides) for sides in itertools.product((0, 1), repeat=len(problem[0]))
    )
    assert total(*problem, away(*problem)) == pytest.approx(least, abs=1e-9)


def test_a_shared_array_is_paid_for_once_and_a_tie_stays_home():
    caller, gains = (0, math.inf), (5, 1)
    assert away([caller, gains], [Array((0, 1), 6)]) == [False, False]
    assert away([caller, gains, gains], [Array((0, 1, 2), 6)]) == [False, True, True]
    assert away([caller, gains, (2, 2)], [Array((0, 1), 4)]) == [False] * 3
    assert away([], []) == []
