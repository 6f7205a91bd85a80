import ast
import pathlib

import pytest

import devplace

PACKAGE = pathlib.Path(devplace.__file__).parent
LAYERS = "_compat _core _kernels _format _keep _split _run".split()
LAYERS += "_on _jit _nojit _chunks _report _cli".split()


def imports(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            yield from (prefix + alias.name for alias in node.names)


@pytest.mark.parametrize("layer", LAYERS)
def test_imports_point_one_way_and_private_jax_stays_in_compat(layer):
    found = {name for path in (PACKAGE / layer).rglob("*.py") for name in imports(path)}
    banned = [f"devplace.{later}" for later in LAYERS[LAYERS.index(layer) + 1 :]]
    banned += ["jax._", "jaxlib"] * (layer != "_compat")
    assert found and [name for name in found if name.startswith(tuple(banned))] == []


def test_every_folder_is_a_layer():
    assert {path.parent.name for path in PACKAGE.glob("*/__init__.py")} == set(LAYERS)
