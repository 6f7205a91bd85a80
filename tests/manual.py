"""Run the examples of a Markdown page in one namespace, and check what they print."""

import contextlib
import io
import pathlib
import re
import textwrap

import jax

from devplace._core import sites

ROOT = pathlib.Path(__file__).parents[1]
_EXAMPLE = re.compile(r"```python\n(.*?)```(?:\n\n```text\n(.*?)```)?", re.DOTALL)


def examples(text):
    """Each example's code, and its expected output or ""."""
    return [(textwrap.dedent(code), output) for code, output in _EXAMPLE.findall(text)]


def run(text, namespace=None):
    namespace = {"__name__": "example", **(namespace or {})}
    assert examples(text)
    for code, output in examples(text):
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            exec(compile(code, "example.py", "exec"), namespace)
        if output:
            want = output.replace("sim:0", sites.at(jax.devices()[0]).name)
            assert _words(printed.getvalue()) == _words(want), printed.getvalue()
    return namespace


def _words(text):
    """The figures in a plan's peak depend on XLA's version and on the device."""
    return re.sub(r"(?m)^peak memory: .*", "peak memory:", text).split()


def page(name):
    return (ROOT / name).read_text(encoding="utf-8")
