import pytest
from support import TESTS

PROGRAM = """
import devplace

def f(x: int, *, label: str) -> float:
    return x

devplace.nojit(f)(1, label="a") + devplace.chunked(size=2)(f)(1, label="a")
devplace.nojit(f)("wrong", label="a")  # error
devplace.nojit(numpy=True)(f)(1)  # error
devplace.nojit(f, vmap_method="parallel")  # error
devplace.chunked(f, size=2)(1, label="a").upper()  # error
devplace.chunked(f, size=2, reduce="mean")  # error
devplace.jacfwd(f, chunk_size=2)(1, lable="a")  # error
"""


@pytest.mark.slow
def test_wrappers_keep_their_functions_signature(monkeypatch):
    api = pytest.importorskip("mypy.api")
    monkeypatch.chdir(TESTS.parent)
    report = api.run(["--config-file=", "--follow-imports=silent", "-c", PROGRAM])[0]
    found = {int(line.split(":")[1]) for line in report.splitlines() if ": error:" in line}
    assert found == {i for i, line in enumerate(PROGRAM.splitlines(), 1) if "# error" in line}
