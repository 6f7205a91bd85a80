"""Whether a residual is worth making again, and from what.

One that is mostly fetched weights is: fetch them again, and repeat the light work on them, such as
a split, a cast or a normalization. What cannot be repeated is saved, if it is small or on the CPU.
"""

from collections.abc import Mapping
from typing import NamedTuple

from devplace._core import avals
from devplace._core.sites import UNPLACED
from devplace._split.fetched import is_light
from devplace._split.graph import Node, Op, Send, Value
from devplace._split.place.follow import VIEWS, Whereabouts
from devplace._split.place.origins import Instance, Origins, Path

_MOST_STEPS = 40
_MOST_WASTE = 16
"""A value is not worth a fetch of more than this many times its size, unless it is a part of it."""


class Recipe(NamedTuple):
    steps: frozenset[Instance] = frozenset()
    """What is computed again."""
    fetches: frozenset[Instance] = frozenset()
    """The steps that cross to an accelerator."""
    saved: frozenset[Instance] = frozenset()
    """What the forward pass must hand over from inside its loops and branches."""
    held: frozenset[Instance] = frozenset()
    """What is in view already, and only has to stay alive."""


def is_fetch(node: Node, found: Mapping[Value, Whereabouts]) -> bool:
    is_send = isinstance(node, Send) and node.site is not UNPLACED
    return is_send and not node.site.is_cpu and found[node.inputs[0]].site.is_cpu


class Recipes:
    """The recipes for a reader at one place in the program."""

    def __init__(self, origins: Origins, found: Mapping[Value, Whereabouts], reader: Path) -> None:
        self._origins, self._found, self._reader = origins, found, reader
        self._known: dict[Instance, Recipe | None] = {}
        self.fetched: set[Value] = set()
        """The values that are in view, and yet should be made again if they have been idle."""

    def operands(self, instance: Instance) -> list[Instance]:
        node, trips = self._origins.makers[instance.value], dict(instance.trips)
        return [self._origins.of(v, trips, self._reader) for v in node.inputs]

    def is_visible(self, instance: Instance) -> bool:
        return self._origins.is_visible(instance, self._reader)

    def of(self, instance: Instance, depth: int = 0) -> Recipe | None:
        """How to make a value again, or None if it is better kept."""
        if instance not in self._known:
            value = instance.value
            is_kept = self.is_visible(instance) and not (
                value in self.fetched or self._is_product(value)
            )
            can_repeat = not is_kept and depth < _MOST_STEPS and self.can_repeat(value)
            recipe = self._expanded(instance, depth) if can_repeat else None
            self._known[instance] = recipe if recipe and self._pays(recipe, instance) else None
        return self._known[instance]

    def is_worthwhile(self, instance: Instance) -> bool:
        """Whether its readers gain if a value is made again: it is fetched, or costs nothing."""
        recipe, value = self.of(instance), instance.value
        if recipe is None:
            return self.is_visible(instance) and value not in self.fetched  # It was only passed on.
        return bool(recipe.fetches) or not (recipe.saved or any(map(self._computes, recipe.steps)))

    def _computes(self, step: Instance) -> bool:
        return not (_is_count(step.value) or (self._on_cpu(step.value) and self._is_part(step)))

    def can_repeat(self, value: Value) -> bool:
        node = self._origins.makers.get(value)
        if isinstance(node, Send):
            return self._on_cpu(node.inputs[0]) or not self._on_cpu(value)
        return isinstance(node, Op) and is_light(node.eqn, node.contents)

    def _expanded(self, instance: Instance, depth: int) -> Recipe:
        own = frozenset({instance})
        fetches = is_fetch(self._origins.makers[instance.value], self._found)
        parts = [Recipe(own, own if fetches else frozenset())]
        for operand in self.operands(instance):
            kept = frozenset({operand} if operand.value.literal is None else ())
            as_it_is = Recipe(held=kept) if self.is_visible(operand) else Recipe(saved=kept)
            parts.append(self.of(operand, depth + 1) or as_it_is)
        return Recipe(*(frozenset().union(*field) for field in zip(*parts, strict=True)))

    def _pays(self, recipe: Recipe, instance: Instance) -> bool:
        value, saved = instance.value, [i.value for i in recipe.saved]
        if len(recipe.steps) > _MOST_STEPS or not all(map(_can_be_saved, saved)):
            return False
        if self._on_cpu(value):
            return sum(v.nbytes for v in saved) < max(value.nbytes, 1)
        *others, largest = sorted([0, *(i.value.nbytes for i in recipe.fetches)])
        if largest > _MOST_WASTE * value.nbytes and not self._is_part(instance):
            return False
        # Holding one value costs little beside a stack, and holding an argument costs nothing.
        held = (i.value for i in recipe.held if i.value in self._origins.makers)
        kept = [*saved, *(() if instance.trips else held)]
        rest = sum(others) + sum(v.nbytes for v in kept if not self._on_cpu(v))
        return rest < max(value.nbytes, largest, 1)

    def _is_product(self, value: Value) -> bool:
        """Whether a value is a product beside the reader. A light one outgrows its factors."""
        node = self._origins.makers.get(value)
        is_product = isinstance(node, Op) and node.name == "dot_general"
        return is_product and self._origins.path(value) == self._reader

    def _is_part(self, instance: Instance) -> bool:
        node = self._origins.makers[instance.value]
        return isinstance(node, Send) or (isinstance(node, Op) and node.name in VIEWS)

    def _on_cpu(self, value: Value) -> bool:
        return self._found[value].site.is_cpu


def _is_count(value: Value) -> bool:
    aval = value.aval
    return (
        avals.is_array(aval)
        and not aval.shape
        and not avals.is_key(aval)
        and aval.dtype.kind in "biu"
    )


def _can_be_saved(value: Value) -> bool:
    aval = value.aval
    is_odd = avals.is_key(aval) or avals.is_meshed(aval) or avals.is_offloaded(aval)
    return avals.is_array(aval) and not is_odd
