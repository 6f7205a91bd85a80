import inspect
import re
from unittest import mock

import jax
import jax.numpy as jnp
import manual
import numpy as np
import pytest
import scipy.sparse
from scipy.sparse.linalg import spsolve
from support import normal

import devplace

PAGES = ["README.md", *sorted(f"docs/{path.name}" for path in manual.ROOT.glob("docs/*.md"))]
PUBLIC = {
    name: value
    for module in (devplace, devplace.testing)
    for name, value in vars(module).items()
    if callable(value) and name in getattr(module, "__all__", [name]) and name[0] != "_"
}


@pytest.fixture(autouse=True)
def scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # The examples run on the accelerator that the tests have already chosen.
    monkeypatch.setattr(devplace.testing, "simulate_accelerator", mock.Mock())


@pytest.mark.parametrize(
    "name", [p for p in PAGES if "recipes" not in p and manual.examples(manual.page(p))]
)
@pytest.mark.slow
def test_examples(name):
    # The rest of that page is run by `test_processes.py`.
    manual.run(manual.page(name).partition("## Several processes")[0])


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # The libraries' own.
def test_recipes(xla):
    for library in ("diffrax", "equinox", "flax", "numpyro", "optax"):
        pytest.importorskip(library)
    manual.run(manual.page("docs/recipes.md"))
    assert xla.on_cpu("potrf") and xla.on_cpu("gesdd|gesvd")
    assert xla.on_cpu(r"syev\w+.*4x4")  # NumPyro has an eigh of its own, at home.


@pytest.mark.parametrize("name", [n for n, v in PUBLIC.items() if "```" in v.__doc__])
@pytest.mark.quick_every(3)
def test_docstrings(name):
    def loss(w, x=1.0):
        return devplace.on("cpu")(jnp.linalg.pinv)(x * w).sum()

    given = dict(jax=jax, jnp=jnp, np=np, devplace=devplace, spsolve=spsolve, **PUBLIC)
    given |= dict(w=normal(3, 3), x=normal(3, 3), a=scipy.sparse.eye(3, format="csr"))
    given |= dict(loss=devplace.jit(loss), network=jnp.matmul, residual=jnp.sin)
    manual.run(PUBLIC[name].__doc__, given)


@pytest.mark.parametrize("name", PUBLIC)
def test_the_reference_has_an_entry_with_every_argument(name):
    """An entry is a heading, or a table's row, that begins with the name or the signature."""
    entries = re.findall(
        rf"(?m)^(?:#+|\|) `(?:testing\.)?{name}(\(.*?\))?`", manual.page("docs/api.md")
    )
    assert entries
    if inspect.isclass(PUBLIC[name]) and not any(entries):
        return  # Users do not make these.
    section = manual.page("docs/api.md").partition(f"{name}{max(entries, key=len)}`")[2]
    described = re.findall(r"\w+", max(entries, key=len) + section.partition("\n#")[0])
    arguments = inspect.signature(PUBLIC[name]).parameters.values()
    named = [a.name for a in arguments if a.kind not in (a.VAR_POSITIONAL, a.VAR_KEYWORD)]
    assert [argument for argument in named if argument not in described] == []


@pytest.mark.parametrize("name", PAGES)
def test_links(name):
    for file, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", manual.page(name)):
        target = (manual.ROOT / name).parent / file if file else manual.ROOT / name
        assert target.exists()
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", manual.page(target))
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
