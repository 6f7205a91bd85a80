"""The tests' own checks fail when they should."""

import subprocess

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import assert_same, python

DIFFERENT = {
    "beside an infinity": lambda: (np.array([np.inf, 2.0]), np.array([np.inf, 1.0])),
    "beside a NaN": lambda: (np.array([np.nan, 2.0]), np.array([np.nan, 1.0])),
    "an infinity's sign": lambda: (np.array([-np.inf]), np.array([np.inf])),
    "weak type": lambda: (jnp.asarray(1.0), jnp.float32(1.0)),
    "a large integer, by one": lambda: (np.array([10**6 + 1]), np.array([10**6])),
    "key": lambda: (jax.random.key(10**6 + 1), jax.random.key(10**6)),
    "container": lambda: ([np.ones(1)], (np.ones(1),)),
}


@pytest.mark.parametrize("pair", DIFFERENT.values(), ids=DIFFERENT)
def test_assert_same_sees_a_difference(pair):
    got, want = pair()
    assert_same(want, want)
    with pytest.raises(AssertionError):
        assert_same(got, want)


def test_a_child_that_hangs_or_dies_is_a_failure():
    with pytest.raises(subprocess.TimeoutExpired):
        python("import time; time.sleep(60)", timeout=0.2)
    with pytest.raises(AssertionError, match="exit status -9"):
        python("import os; os.kill(os.getpid(), 9)")
