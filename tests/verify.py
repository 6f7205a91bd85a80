"""An independent check of a plan, by following it with slots in place of arrays."""

from devplace._split.cut.steps import Body, Call, Free, Move, Repeat, Run, Slot, Step, Switch
from devplace._split.plan import Plan


def verify(plan: Plan, donated: tuple[int, ...] = ()) -> None:
    """Raise unless each step finds its inputs alive and in place, and none leaks or moves twice."""
    constants = _follow(plan, plan.setup, set(), set())
    protected = constants | {s for i, s in enumerate(plan.main.params) if i not in donated}
    _follow(plan, plan.main, constants, protected)
    found = [plan.slots[slot].site for slot in plan.main.results]
    _require(found == [d.site for d in plan.destinations], "a result is at the wrong site")


def _follow(plan: Plan, body: Body, outer: set[int], protected: set[int]) -> set[int]:
    alive = outer | set(body.params)
    seen = {plan.slots[slot] for slot in alive}
    for at, step in enumerate(body.steps):
        if isinstance(step, Free):
            _require(
                alive - outer >= set(step.slots), "a slot is freed twice, or by the wrong body"
            )
            alive -= set(step.slots)
            continue
        _require(step.reads <= alive, "a slot is read before it is written, or after it is freed")
        _check_sites(plan, step, seen)
        later = body.steps[at + 1 :] if step.bodies or getattr(step, "donated", ()) else ()
        needed = set(body.results).union(*(other.reads for other in later))
        for inner in step.bodies:
            _follow(plan, inner, alive, protected | (needed if isinstance(step, Switch) else alive))
        if isinstance(step, Run):
            spent = {step.inputs[i] for i in step.donated}
            _require(spent.isdisjoint(protected), "a buffer that the plan does not own is donated")
            _require(spent.isdisjoint(needed), "a live buffer is donated")
        if isinstance(step, Move) and not step.transfers[0].copy:
            protected = protected | step.shared
        alive |= set(step.outputs)
        seen |= {plan.slots[slot] for slot in step.outputs}
    _require(alive >= set(body.results), "a result is freed")
    _require(alive - outer <= {*body.results, *body.params}, "a dead value is never freed")
    return alive


def _check_sites(plan: Plan, step: Step, seen: set[Slot]) -> None:
    before, after = ([plan.slots[s] for s in slots] for slots in (step.inputs, step.outputs))
    if isinstance(step, Run):
        segment = step.segment
        _require(
            [(s.value.aval, s.site.processor) for s in before]
            == [(v.aval, segment.site) for v in segment.inputs],
            "a segment has the wrong input",
        )
        known = set(segment.inputs)
        for node in segment.nodes:
            _require(
                all(v in known or v.literal is not None for v in node.reads),
                "a segment lacks a value",
            )
            known.update(node.outputs)
    elif isinstance(step, Move):
        for old, new, transfer in zip(before, after, step.transfers, strict=True):
            route = transfer.start, transfer.end
            _require(
                old.value.aval == new.value.aval and route == (old.site, new.site),
                "a move is mislabelled",
            )
            _require(
                transfer.copy or transfer.is_asked or new not in seen,
                "a value goes to the same site twice",
            )
    elif isinstance(step, Call):
        _require(
            all(slot.site.processor == step.node.site for slot in before),
            "a call's input is elsewhere",
        )
    else:
        columns = [after, *([plan.slots[s] for s in body.results] for body in step.bodies)]
        columns += [before] if isinstance(step, Repeat) else []
        _require(
            len({tuple(s.site for s in c) for c in columns}) == 1, "a carried value changes site"
        )


def _require(condition, fault):
    assert condition, f"The plan is invalid: {fault}."
