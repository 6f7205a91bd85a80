"""A call's slow lines, as the operations and flows that `choose` places, with measured times.

A candidate is all the pieces that one pasted `on(only=...)` would move: on one line, the linear
algebra, or a heavy operation of another name, or the light work. So this line has three:

    jnp.tanh(jnp.linalg.pinv(x)).sum()    # svd, dot_general, and the rest.

What is not slow stays where it is, at home or in the loop that holds it.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from devplace._compat.types import Array
from devplace._core import operations
from devplace._core.errors import Line, Source, is_library
from devplace._core.sites import Site
from devplace._core.tags import Tag
from devplace._report import pieces
from devplace._report.advice import NO_LINE, Row
from devplace._report.choose import CALLER, Flow, Operation
from devplace._report.pieces import Piece
from devplace._report.trial import Trial
from devplace._split.graph import Reason, Value

_SLOW_SHARE = 0.01
"""Of a call's time, what makes a candidate worth timing on other devices."""
_LINEAR_ALGEBRA = operations.DECOMPOSITIONS | {"custom_linear_solve"}


class Study(NamedTuple):
    """The first operation is the `CALLER`, and each of the others has a row."""

    operations: list[Operation]
    flows: list[Flow]
    rows: list[Row]
    share: float
    """Of the time of all the call's steps, that of the rows."""
    names: dict[Line, set[str]]
    """All the operations of each line, slow or not."""


def study(trial: Trial, devices: Sequence[Site], unsupported: Tag) -> Study:
    """The first device is home. What it cannot compile, the trial runs under `unsupported`."""
    alone, home, total = trial.pieces(), devices[0], sum(trial.seconds.values())
    shares, at_home = dict[Piece, float](), dict[Piece, float]()
    for step, seconds in alone.items():
        shares |= pieces.fitted(seconds, trial.seconds[step])
        for piece in seconds:
            if piece.main.obeyed == unsupported:
                at_home[piece] = math.inf
            elif step.site == home and _is_free(piece):
                at_home[piece] = min(seconds[piece], shares[piece])
    groups = _slow_groups(at_home, shares, _SLOW_SHARE * total)
    slow = {piece: i for i, group in enumerate(groups, 1) for piece in group}
    whole = _on_each(trial, {p: at_home[p] for p in at_home if p in slow}, devices)
    own = [pieces.own(pieces.fitted(seconds)) for seconds in whole]

    def holder(piece: Piece | None) -> int:
        return CALLER if piece is None else slow.get(piece) or holder(piece.inside)

    flows, after = _flows(trial, [*shares], holder, len(devices))
    found, rows = [Operation((0.0, *[math.inf] * (len(devices) - 1)))], []
    for i, group in enumerate(groups, 1):
        outer = holder(group[0].inside)
        times = tuple(sum(seconds[p] for p in group) for seconds in own)
        found.append(Operation(times, outer if CALLER < outer < i else None, frozenset(after[i])))
        outermost = [p for p in group if holder(p.inside) != i]
        on = {d.name: sum(t[p] for p in outermost) for d, t in zip(devices, whole, strict=True)}
        to = {
            d.name: sum(flow.seconds[k] for flow in flows if i in flow.users)
            for k, d in enumerate(devices)
        }
        rows.append(Row(_names(group), _line(group[0]), on, to, home.name))
    covered = sum(shares[p] for p in slow if holder(p.inside) == CALLER)
    names = defaultdict(set)
    for piece in at_home:
        names[piece.line].update(piece.names)
    return Study(found, flows, rows, covered / total if total else 0.0, names)


def _is_free(piece: Piece) -> bool:
    """Whether no annotation or transfer of the user's has decided where a piece runs."""
    node = piece.main
    is_decided = node.reason is Reason.FOLLOWS or (node.obeyed and not node.obeyed.is_home)
    return bool(piece.names) and not is_decided


def _line(piece: Piece) -> Line:
    """Work that no line of the user's leads to has that of the call of `autoplace`."""
    is_users = piece.line[1] and not is_library(piece.line[0]) and piece.line != Source.here().line
    return piece.line if is_users else NO_LINE


def _slow_groups(
    at_home: Mapping[Piece, float], shares: Mapping[Piece, float], least: float
) -> list[list[Piece]]:
    groups: dict[tuple[Line, str], list[Piece]] = defaultdict(list)
    for piece in at_home:
        kind = "light" if piece.is_light else piece.names[0]
        groups[piece.line, "linear algebra" if kind in _LINEAR_ALGEBRA else kind].append(piece)
    return [
        group
        for group in groups.values()
        if sum(shares[p] for p in group) >= least or any(math.isinf(at_home[p]) for p in group)
    ]


def _names(group: Sequence[Piece]) -> tuple[str, ...]:
    """Without those that only a derivative has, of which a pasted block would warn."""
    forward = [piece for piece in group if not piece.main.backward] or group
    names = [*dict.fromkeys(name for piece in forward for name in piece.names)]
    return tuple([name for name in names if name != "triangular_solve"] or names)


def _on_each(
    trial: Trial, at_home: dict[Piece, float], devices: Sequence[Site]
) -> list[dict[Piece, float]]:
    """The times of some pieces on each device. The first of each model stands for the others."""
    first: dict[tuple[str, str], Site] = {}
    like = [first.setdefault((d.platform, d.devices[0].device_kind), d) for d in devices]
    others = [site for site in first.values() if site != devices[0]]

    def time(piece: Piece, args: list[Array]) -> dict[Site, float]:
        return {s: trial.cutter.seconds(piece, args, s) for s in others if piece in at_home}

    measured = trial.measure(time).values() if at_home and others else ()
    found = {piece: times for segment in measured for piece, times in segment.items()}
    return [
        {p: found.get(p, {}).get(site, math.inf) for p in at_home} if site in others else at_home
        for site in like
    ]


def _flows(
    trial: Trial, every: Sequence[Piece], holder: Callable[[Piece | None], int], count: int
) -> tuple[list[Flow], dict[int, set[int]]]:
    """The arrays that operations share; and for each operation, the earlier ones that it awaits."""
    aliases, speeds = trial.cutter.aliases, trial.plan.speeds
    users: dict[Value, set[int]] = defaultdict(lambda: {CALLER})
    calls, needs = dict[Value, int](), dict[Value, set[int]]()
    after: dict[int, set[int]] = defaultdict(set)
    ending = [(trial.plan.slots[slot].value, CALLER) for slot in trial.plan.main.results]
    for piece in every:
        i, inputs = holder(piece), [aliases.get(v, v) for v in piece.segment.inputs]
        needed = set[int]().union(*(needs.get(v, ()) for v in inputs))
        for j in needed - {i} if i != CALLER else ():
            after[max(i, j)].add(min(i, j))
        # What a loop's body reads from outside need only be where the body's own pieces are.
        for value in (aliases.get(v, v) for v in piece.operands):
            users[value].add(i)
        for value in piece.segment.outputs:
            users[value], calls[value], needs[value] = {i}, piece.calls, (needed | {i}) - {CALLER}
        for body in piece.main.bodies:
            ending += [(value, i) for value in body.results]
            users |= {value: {i} for value in body.params}
            calls |= dict.fromkeys(body.params, piece.calls * piece.trips)
    for value, i in ending:
        users[aliases.get(value, value)].add(i)
    seconds: dict[frozenset[int], float] = defaultdict(float)
    for value, ends in users.items():
        seconds[frozenset(ends)] += calls.get(value, 1) * speeds.crossing(value.nbytes)
    shared = ((ends, price) for ends, price in seconds.items() if len(ends) > 1)
    return [Flow(ends, (0.0, *[price] * (count - 1))) for ends, price in shared], after
