"""The stand-ins. Each runs once, in a process of its own, which reports what it saw."""

import functools
import json
import re

import pytest
from support import python, refused

import devplace
from devplace._compat import standin

with_every_read = pytest.mark.skipif(not standin.link.SEES_EVERY_READ, reason="needs Python 3.12")


@functools.cache
def seen(like):
    return json.loads(python(f"import traits; traits.main({like!r})"))


@pytest.mark.parametrize(
    "like, platform, exported",
    [("", "cpu", "cpu"), ("cuda", "gpu", "sim"), ("metal", "METAL", "sim")],
)
@pytest.mark.slow
def test_what_it_says_it_is(like, platform, exported):
    assert seen(like)["names"] == [platform, platform, "cpu", exported]


@pytest.mark.slow
def test_the_plain_one_is_not_strict():
    found = seen("")
    assert found["products"] == dict.fromkeys(found["products"], False)
    assert found["reads"]["device"] == {"is_view": True, "reads": []}
    assert found["in_callback"] == dict.fromkeys(["cpu", "launch", "read", "upload"], "ok")


@pytest.mark.slow
def test_it_answers_to_cuda_and_has_what_is_imported_later():
    assert seen("cuda")["late"] == {"by name": True, "spsolve": [0.5, 0.5], "callback": 4.0}


def test_a_launch_holds_the_calling_thread():
    assert seen("cuda")["is_ready_after_launch"]


def test_only_default_precision_float32_products_round_as_tf32():
    rounded = {name for name, is_rounded in seen("cuda")["products"].items() if is_rounded}
    assert rounded == {"default", "named default", "convolution"}


@with_every_read
def test_reading_device_memory_copies_and_pinned_memory_does_not():
    assert seen("cuda")["reads"] == {
        "device": {"is_view": False, "reads": [[4096, "device"]]},
        "pinned_host": {"is_view": True, "reads": [[4096, "pinned_host"]]},
        "cpu": {"is_view": True, "reads": []},
    }


def test_a_callback_may_use_the_cpu_but_not_its_caller():
    found = seen("cuda")["in_callback"]
    assert found["cpu"] == "ok"
    assert "cannot run a program on the accelerator" in found["launch"]
    assert "cannot put an array on the accelerator" in found["upload"]
    assert (
        "cannot read an array from the accelerator" in found["read"]
    ) == standin.link.SEES_EVERY_READ


def test_a_slow_link_charges_each_crossing_once():
    assert seen("cuda")["crossings"] == {
        "device_get": 1,
        "device_put": 1,
        "from the cpu": 1,
        "numpy argument": 1,
        "numpy argument, compiled": 1,
        "resident argument": 0,
        "cpu alone": 0,
        "callback": 2,
    }


@pytest.mark.parametrize(
    "what, stage, text",
    [
        ("float32", "none", "ok"),
        ("float64", "compile", "JaxRuntimeError: UNIMPLEMENTED.*f64"),
        ("complex", "compile", "JaxRuntimeError: UNIMPLEMENTED.*complex"),
        ("svd", "lower", "NotImplementedError.*not found for platform sim"),
        ("eigh", "lower", "NotImplementedError.*'eigh' not found"),
        ("cholesky", "compile", "JaxRuntimeError.*cholesky"),
        ("qr", "compile", "JaxRuntimeError.*Qr"),
        ("solve", "compile", "JaxRuntimeError.*triangular_solve"),
        ("callback", "lower", "not supported on sim"),
        ("print", "lower", "NotImplementedError.*debug_"),
    ],
)
def test_where_metal_fails(what, stage, text):
    found_stage, outcome = seen("metal")["programs"][what]
    assert found_stage == stage and re.search(text, outcome)


def test_metal_holds_no_wide_array_and_leaves_the_cpu_alone():
    found = seen("metal")
    assert all("cannot hold an array" in outcome for outcome in found["wide_uploads"])
    assert len(found["wide_uploads"]) == 4 and found["wide_on_cpu"] == "ok"


@pytest.mark.parametrize("like", ["CUDA", "gpu", "", 1, ["cuda"]])
def test_a_bad_like(like):
    with refused('like must be "cuda", "metal" or None'):
        devplace.testing.simulate_accelerator(like=like)


def test_a_second_call():
    assert seen("cuda")["again"][:2] == ["ok", "ok"]
    assert (
        "like='metal', but the stand-in was already made with like='cuda'"
        in (seen("cuda")["again"][2])
    )
    assert "already made with like=None" in seen("")["again"][1]
