"""A type checker catches wrong uses, and passes right ones."""

import os
import re
import subprocess
import sys

import pytest
from support import TESTS

USES = """
import jax
import devplace

def f(x: jax.Array, *, n: int = 1) -> jax.Array:
    return x * n

x = jax.numpy.ones(3)
devplace.on(3.5)  # wrong
devplace.on("cpu", only=3)  # wrong
devplace.transfer(x, None)  # wrong
devplace.override({"cpu": 0})  # wrong
devplace.jit(f, static_argnum=0)  # wrong
devplace.jit(f, device=0)  # wrong
devplace.on("cpu")(f)(x, m=2)  # wrong
devplace.jit(f)(x, n="two")  # wrong
devplace.jit(static_argnames="n")(f)()  # wrong
devplace.orchestrate(f)(x, x)  # wrong
devplace.nojit(f)("x")  # wrong
devplace.chunked(f, size=2)(x, m=2)  # wrong
devplace.jacfwd(f, chunk_size=2)(x, n="two")  # wrong
text: str = devplace.jit(f)(x)  # wrong

y: jax.Array = devplace.jit(static_argnames="n")(devplace.on("gpu|cpu")(f))(x, n=2)
y = devplace.orchestrate(devplace.nojit(devplace.chunked(f, size=2)))(x)
with devplace.override({"cpu": "home"}), devplace.orchestrate():
    y = devplace.transfer(y, y.sharding)
print(devplace.jit(f).lower(jax.ShapeDtypeStruct((3,), "float32")).as_text())
"""


@pytest.mark.slow
def test_mypy_finds_the_wrong_uses_and_no_others(tmp_path):
    pytest.importorskip("mypy")
    (tmp_path / "uses.py").write_text(USES)
    done = subprocess.run(
        [sys.executable, "-m", "mypy", "--follow-imports=silent", tmp_path / "uses.py"],
        capture_output=True,
        text=True,
        cwd=TESTS.parent,
        env=os.environ | {"MYPYPATH": str(TESTS.parent)},
    )
    found = {int(n) for n in re.findall(r"uses\.py:(\d+): error", done.stdout)}
    wrong = {n for n, line in enumerate(USES.splitlines(), 1) if line.endswith("# wrong")}
    assert found == wrong, done.stdout + done.stderr
