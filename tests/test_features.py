"""An annotation is obeyed or refused, whatever holds it. `features.py` has the table.

`make test` runs a seeded sample of its cells. `DEVPLACE_CELLS=all` runs them all, and
`DEVPLACE_CELLS='only.*scan'` those whose name matches.
"""

import importlib
import os
import random
import re
import sys

import features
import jax
import jax.numpy as jnp
import pytest
from jax.extend.core import Primitive
from jax.extend.core.primitives import jit_p
from support import X

import devplace
from devplace._compat import experimental
from devplace._core import survey
from devplace._core.primitives import placed_p


def chosen_cells():
    wanted = os.environ.get("DEVPLACE_CELLS")
    if wanted:
        return [c for c in features.CELLS if wanted == "all" or re.search(wanted, "-".join(c))]
    # Each context once, and with it each feature and each runner several times.
    rows, runners = list(features.FEATURES), list(features.RUNNERS)
    shuffle = random.Random(0).shuffle
    shuffle(rows), shuffle(runners)
    cells = [
        (rows[i % len(rows)], context, runners[(i + i // len(rows)) % len(runners)])
        for i, context in enumerate(features.CONTEXTS)
    ]
    return [(f, c, "max_bytes" if features.FEATURES[f].needs_budget else r) for f, c, r in cells]


@pytest.mark.filterwarnings("ignore:only=.* matched no")
@pytest.mark.parametrize("cell", chosen_cells(), ids="-".join)
@pytest.mark.quick_every(2)
def test_a_cell_is_obeyed_or_refused(cell):
    if not features.applies(*cell):
        pytest.skip("JAX itself cannot do this, or it leaves nothing to place")
    allowed = {"obeyed", "refused"} if features.may_refuse(*cell) else {"obeyed"}
    assert features.outcome(*cell) in allowed


def test_the_table_notices_an_annotation_that_is_ignored(monkeypatch):
    monkeypatch.setattr(features.Placed, "on", features.Plain.on)
    for feature in ("on", "residuals", "mesh"):
        assert features.outcome(feature, "scan", "devplace.jit") == "ignored"
    monkeypatch.setitem(features.RUNNERS, "max_bytes", jax.jit)
    assert features.outcome("weights", "scan", "max_bytes") == "ignored"


NO_USERS_PROGRAM = {
    "JAX writes the program itself": "scatter-add scatter-sub scatter-mul scatter-min scatter-max"
    " select_and_scatter closed_call call eval_jaxpr remat_opt call_hi_primitive_linearized",
    "it is part of a kernel, as under `pallas`": "dot_product_attention_fwd"
    " dot_product_attention_bwd",
    "it is experimental, and is closed like `compute_on`": "xla_metadata_call program_order"
    " fused_call cudnn_fusion",
}
"""Primitives that hold a program and have no column, by the reason."""


def jax_modules():
    """Those that are loaded, but for Pallas, whose own compilers refuse what they do not know."""
    loaded = list(sys.modules.items())
    return [m for name, m in loaded if m and name.startswith("jax.") and "pallas" not in name]


def holders():
    """The primitives of the installed JAX whose source binds or types them with a program."""
    found, program = set(), r"\b(\w*jaxprs?|branches|callee|call|_prim)"
    for module in jax_modules():
        own = {k: p for k, p in vars(module).items() if isinstance(p, Primitive)}
        if not own or not getattr(module, "__file__", None):
            continue
        with open(module.__file__, encoding="utf-8") as file:
            source = file.read()
        for name, arguments in re.findall(r"\b(\w+_p)\.bind\(((?:[^()]|\([^()]*\))*)", source):
            if name in own and re.search(rf"{program}=|subfuns=", arguments):
                found.add(own[name].name)
    return found


def test_every_primitive_that_holds_a_program_has_a_column():
    columns = " ".join(context.primitives for context in features.CONTEXTS.values())
    known = {*columns.split(), *" ".join(NO_USERS_PROGRAM.values()).split()}
    found = holders()
    assert {"jit", "scan", "while", "cond", "reduce", "custom_vjp_call"} <= found
    assert found <= known, "add a context to features.py for each of these"


@pytest.mark.parametrize("name", [name for name, c in features.CONTEXTS.items() if c.primitives])
def test_a_column_brings_about_its_primitive(name):
    context = features.CONTEXTS[name]
    f = context.wrap(features.Placed, devplace.on("cpu")(features.work))
    found = survey.survey(jax.make_jaxpr(f)(X)).primitives
    # Before JAX 0.12.2, custom_root is a custom_jvp.
    assert not found.isdisjoint(
        [*context.primitives.split(), *["custom_jvp_call"] * (name == "custom_root")]
    )


NO_RULE_NEEDED = {
    "forwarding_rules": "it only saves a copy",
    "custom_typechecks": "the abstract evaluation does the same",
    "pp_eqn_rules": "a program prints itself",
    "pp_subjaxprs_rules": "a program prints itself",
    "decompose_partition_rules": "a region is lowered whole, so it is not partitioned by parts",
    "shard_map_collective_rules": "that is the same table's name in JAX 0.12.1",
}
"""JAX's tables that have a rule for `jit` and need none for a region, with the reason."""


def test_every_table_with_a_rule_for_jit_has_one_for_regions():
    for module in (experimental.JET, experimental.SPARSE, experimental.KEY_REUSE):
        importlib.import_module(module)
    jax.make_jaxpr(devplace.on("cpu")(jnp.sin))(X)  # A bind registers rules in those modules.
    tables = {
        name: table
        for module in jax_modules()
        for name, table in vars(module).items()
        if isinstance(table, dict) and jit_p in table
    }
    assert {"primitive_jvps", "jet_rules", "error_checks"} <= tables.keys()
    assert {
        name for name, table in tables.items() if placed_p not in table
    } <= NO_RULE_NEEDED.keys()
