"""Sums over the batch that a loop only accumulates, which can wait until the loop has ended.

The gradient of a parameter that all matrices share is such a sum:

    scan { total += sum_over_batch(x) }    ->    sum_over_batch(scan { total += x })

In the kernel, each lane holds its own *share* of `total`. That is right so long as all that is done
to a share is linear, and all that is added to it is a share or zero.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from devplace._kernels.ssa import Step, Value

_IN_ALL = (
    "add add_any broadcast_in_dim complex concatenate conj convert_element_type copy cumsum imag"
    " neg pad real reduce_sum reshape rev slice split squeeze stack sub transpose unstack"
)
_LINEAR: dict[str, Sequence[slice]] = {
    **dict.fromkeys(_IN_ALL.split(), (slice(None),)),
    **dict.fromkeys(("mul", "dot_general"), (slice(1), slice(1, 2))),
    **dict.fromkeys(("div", "dynamic_slice", "gather"), (slice(1),)),
    **dict.fromkeys(("select_n", "triangular_solve"), (slice(1, None),)),
    "dynamic_update_slice": (slice(2),),
    "scatter-add": (slice(0, 3, 2),),
}
"""For each primitive, the sets of operands in which it is linear."""


def find(
    steps: Sequence[Step], sums: Sequence[Step], links: Iterable[tuple[Value, Value, int]]
) -> set[Value] | None:
    """The values that some sums over the batch make shares, or None if one is needed whole."""
    after: dict[Value, list[Value]] = defaultdict(list)
    for a, b, _ in links:
        after[a].append(b)
        after[b].append(a)
    plain = [step for step in steps if not step.control and step not in sums]
    for step in plain:
        for value in step.inputs:
            after[value] += step.outputs
    shares, todo = set[Value](), [step.outputs[0] for step in sums]
    while todo:
        if (value := todo.pop()) not in shares and not value.is_zero:
            shares.add(value)
            todo += after[value]
    is_inexact = all(value.aval.dtype.kind in "fc" for value in shares)
    touched = (step for step in plain if not shares.isdisjoint(step.outputs))
    return shares if is_inexact and all(_is_linear(step, shares) for step in touched) else None


def _is_linear(step: Step, shares: set[Value]) -> bool:
    count = sum(value in shares for value in step.inputs)
    return any(
        0 < count == sum(value in shares for value in operands)
        and all(value in shares or value.is_zero for value in operands)
        for operands in map(step.inputs.__getitem__, _LINEAR.get(step.name, ()))
    )
