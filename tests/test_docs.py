import importlib.util
import inspect
import json
import os
import pathlib
import re
import sys
from unittest import mock

import jax
import jax.numpy as jnp
import manual
import numpy as np
import pytest
import scipy.sparse
from scipy.sparse.linalg import spsolve
from support import in_child, normal

import devplace
from devplace._run.move import copies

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
    manual.run(manual.page("docs/recipes.md").partition("## A checkpoint")[0])
    assert xla.on_cpu("potrf") and xla.on_cpu("gesdd|gesvd")
    assert xla.on_cpu(r"syev\w+.*4x4")  # NumPyro has an eigh of its own, at home.


def recipe(heading):
    """Run one section of the recipes, and give its variables."""
    section = manual.page("docs/recipes.md").partition(f"\n## {heading}")[2].partition("\n## ")[0]
    return manual.run(section, dict(jax=jax, jnp=jnp, devplace=devplace))


def stream_a_gigabyte(folder):
    import resource

    os.chdir(folder)
    names, side, count = recipe("A checkpoint"), 2048, 64
    size = 4 * side * side
    header = {
        f"layers.{i}": dict(dtype="F32", shape=[side] * 2, data_offsets=[i * size, i * size + size])
        for i in range(count)
    }
    with open("large.safetensors", "wb") as file:  # It is one hole, and takes no room on the disk.
        text = json.dumps(header).encode().ljust(8184)
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(8192 + count * size)
    weights, h = names["mapped"]("large.safetensors"), jnp.ones((1, side))
    infer = devplace.jit(names["forward"], max_bytes=8 * size)
    print(infer.plan(weights, h))

    # This limits all memory that can be written to, and leaves out files that are only read.
    used = int(re.search(r"VmData:\s*(\d+)", pathlib.Path("/proc/self/status").read_text())[1])
    resource.setrlimit(resource.RLIMIT_DATA, (1024 * used + count * size * 3 // 4, -1))
    with pytest.raises(MemoryError):
        np.empty(count * size, np.uint8)
    for args in ((weights, h), infer.place(weights, h)):
        assert not infer(*args).any()


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it limits memory as Linux does")
def test_a_checkpoint_need_not_fit_in_memory(tmp_path):
    pytest.importorskip("safetensors")
    if jax.devices()[0].device_kind != "cpu":
        pytest.skip("a GPU's driver needs the address space")
    in_child(stream_a_gigabyte, str(tmp_path))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # The libraries' own.
def test_keras_recipes(monkeypatch, tmp_path):
    if not importlib.util.find_spec("keras_hub"):
        pytest.skip("there is no KerasHub")
    monkeypatch.setenv("KERAS_BACKEND", "jax")
    monkeypatch.setenv("KERAS_HOME", str(tmp_path))
    uploaded, upload = [], copies._upload
    monkeypatch.setattr(copies, "_upload", lambda x, *a: uploaded.append(x) or upload(x, *a))
    names = recipe("Keras")
    weights = {id(variable.value) for variable in names["gpt"].weights}
    kept = [x for x in uploaded if id(x) in weights]
    assert len({*map(id, kept)}) == len(kept) and sum(x.nbytes for x in kept) > 1e6
    assert [plan.name for plan in names["run"].plans].count("train_step") == 1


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
