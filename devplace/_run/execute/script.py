"""Steps as the lines of one Python function, as someone would write them by hand:

    def run(env):
        for env[2] in f1:
            env[3] = f2(env[1])
            [env[4]] = f3(env[3])

`env` is the list of slots, and each `f` is a route, an executable or the like. The text holds
nothing but slot numbers. A closure for each step would add a fifth to a loop of small segments.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax

from devplace._run.execute.lanes import Action
from devplace._split.cut.steps import Move, Run, Step

_FILE = f"{__file__}, generated"


class Line(NamedTuple):
    text: str
    uses: object = None
    """What `{}` in the text stands for."""
    step: Step | None = None
    """The step from which to look for the cause, if the line runs out of memory."""


def _listed(slots: Iterable[int]) -> str:
    return ", ".join(f"env[{slot}]" for slot in slots)


def launch(call: Callable[..., object], step: Run) -> Line:
    return Line(f"[{_listed(step.outputs)}] = {{}}({_listed(step.inputs)})", call, step)


def hop(new: int, route: Callable[[Any], object], old: int, step: Move) -> Line:
    return Line(f"env[{new}] = {{}}(env[{old}])", route, step)


def assign(new: Sequence[int], old: Sequence[int]) -> Line:
    return Line(f"[{_listed(new)}] = [{_listed(old)}]")


def free(slots: Iterable[int]) -> list[Line]:
    return [Line(f"env[{slot}] = None") for slot in slots]


def do(action: Action) -> Line:
    return Line("{}(env)", action)


def indented(lines: Iterable[Line]) -> list[Line]:
    return [line._replace(text=f"    {line.text}") for line in lines]


def function(lines: Sequence[Line], explain: Callable[[Exception, Step], None]) -> Action:
    """The function whose body is these lines. `explain` may replace an error of XLA's."""

    def explain_line(failure: Exception) -> None:
        number = failure.__traceback__.tb_lineno if failure.__traceback__ else 0
        if step := steps[number]:
            explain(failure, step)

    body = [
        Line("try:"),
        *indented([*lines, Line("pass")]),
        Line("except {} as failure:", jax.errors.JaxRuntimeError),
        *indented([Line("{}(failure)", explain_line), Line("raise")]),
    ]
    whole = dict(enumerate([Line("def run(env):"), *indented(body)], 1))
    steps = {number: line.step for number, line in whole.items()}
    names: dict[str, Any] = {f"f{number}": line.uses for number, line in whole.items()}
    text = "\n".join(line.text.format(f"f{number}") for number, line in whole.items())
    exec(compile(text, _FILE, "exec"), names)
    return names.pop("run")  # Left among its own globals, it would be freed only by the collector.
