"""From a function and its arguments to a program.

    call = Tracer(f, JitOptions(), {"static_argnums": 1}).trace((x, 3), {})
    call.program(*call.args)    # The flat results of `f(x, 3)`.

`jax.jit` does the tracing, so that arguments and options mean just what they mean there.
"""

import functools
import weakref
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax

from devplace._compat import jaxprs, jits, traces
from devplace._compat.types import Tree
from devplace._core import overrides, survey, targets
from devplace._core.cache import Cache
from devplace._core.errors import error, explaining_recursion
from devplace._core.options import JitOptions
from devplace._core.program import Program
from devplace._core.sites import HOME, Location
from devplace._core.survey import Trait
from devplace._core.tags import Tag
from devplace._format import words
from devplace._on import binds, layers, runner, scope
from devplace._run import launch
from devplace._run.execute import bridge

Function = Callable[..., object]


class Call(NamedTuple):
    """A function traced for one call."""

    program: Program
    args: list[Any]
    """The program's arguments: closed-over tracers and `Ref`s, then the call's own."""
    traced: jax.stages.Traced
    """JAX's own record of the trace."""
    out_tree: Tree

    @property
    def is_plain(self) -> bool:
        """Whether `jax.jit` alone would get the call right."""
        traits = survey.survey(self.traced.jaxpr).traits
        is_bare = self.program.tag is None and self.program.options.max_bytes is None
        return is_bare and traits.isdisjoint({Trait.PLACED, Trait.TABLES})

    @property
    def has_rules(self) -> bool:
        return Trait.RULES in survey.survey(self.traced.jaxpr).traits

    @property
    def has_high_types(self) -> bool:
        """Whether it takes or gives a type of the user's own, which only a `bind` takes apart."""
        jaxpr = self.program.jaxpr
        return jaxpr.is_high and any(aval.is_high for aval in (*jaxpr.in_avals, *jaxpr.out_avals))

    def within(self, options: JitOptions) -> "Call":
        return self._replace(program=self.program.within(options))

    def placed(self, args: Sequence[object], kwargs: Mapping[str, object]) -> tuple[Any, ...]:
        """What `place` gives: the call's own arguments, with the values of its keywords last."""
        moved = defaultdict(list)
        for old, new in zip(self.args, launch.place(self.program, self.args), strict=True):
            moved[id(old)].append(new)
        # One array may be several leaves, and static ones are not among the program's arguments.
        given = tuple(args), dict(kwargs)
        args, named = jax.tree.map(lambda x: (moved[id(x)] or [x]).pop(0), given)
        return *args, *(named[name] for name in kwargs)

    def in_open_blocks(self) -> "Call":
        """The call with the blocks that are open around it, for a stage that runs nothing."""
        program = binds.under(scope.tags_for(self.program.jaxpr), self.program)
        call = self._replace(program=program).within(layers.open_options(traces.enclosing()))
        if call.has_high_types and not call.is_plain:
            raise error(
                f"{program.name} takes or returns a hijax type, so it can be called, but not"
                " planned or lowered by itself. Do that to a function of the arrays in that type."
            )
        return call


def call_of(traced: jax.stages.Traced, args: Sequence[Any], tag: Tag | None, known: Cache) -> Call:
    """What a `jax.jit` has traced, as a program. `known` has the programs of earlier traces."""
    params, tracers = jits.traced_parts(traced)

    def build() -> binds.Operation:
        home = Location(tag.site, True) if tag and tag.site is not HOME else None
        with explaining_recursion:
            if tag or Trait.PLACED in survey.survey(params["jaxpr"]).traits:
                binds.refuse_layouts(params)
            return binds.of_jit(params, tag, home)

    identity, owners = binds.identify(jits.jit_p, params)
    program, refs = known.get((identity, tag), build, owners)
    operands = [*refs, *tracers, *args]
    traces.refuse_leaked(operands)
    return Call(program, operands, traced, traced.out_tree)


class NotPlain(Exception):
    """The function has something in it that `jax.jit` alone would get wrong."""


class Tracer:
    """Traces one function, once for each signature."""

    def __init__(
        self,
        fun: Function,
        options: JitOptions,
        for_jax: Mapping[str, object],
        is_weak: bool = False,
    ) -> None:
        """With `is_weak` the caller must keep `fun` alive, and a cache of tracers does not."""
        self._options, self._for_jax, self._programs = options, for_jax, Cache(2048)
        self.has_new_trace = False
        """Set when `plain` is traced, so that its caller can tell a first call."""
        name = words.name_of(fun)
        if is_weak:
            fun = weakref.proxy(fun)

        # A function of our own, so that JAX's caches let go of the traces when we do.
        @functools.wraps(fun, updated=())
        def traced(*args: object, **kwargs: object) -> object:
            return fun(*args, **kwargs)

        traced.__name__ = name
        self._fun, self.jitted = traced, jits.jit(traced, for_jax)
        self.parse = jits.argument_parser(self.jitted)

    def trace(self, args: Sequence[object], kwargs: Mapping[str, object]) -> Call:
        with explaining_recursion, runner.deciding():
            traced = self.jitted.trace(*args, **kwargs)
        call = call_of(traced, self.parse(args, kwargs)[1], self._tag(), self._programs)
        return call.within(self._options)

    def _tag(self) -> Tag | None:
        if (device := self._options.device) is None:
            return None
        site = bridge.reachable(targets.resolve(overrides.renamed(device)))
        return Tag(site, written=overrides.as_written(device), is_home=True)

    def plain(self) -> Function:
        """A `jax.jit` of the function, which raises `NotPlain` where that would not do."""

        @functools.wraps(self._fun)
        def plain(*args: object, **kwargs: object) -> object:
            if jax.config.jax_disable_jit:
                return self._fun(*args, **kwargs)
            with explaining_recursion, runner.orchestrating():
                traced = self.jitted.trace(*args, **kwargs)
                traits = survey.survey(traced.jaxpr).traits
            if not traits.isdisjoint({Trait.PLACED, Trait.TABLES}):
                raise NotPlain
            self.has_new_trace = True
            operands = *jits.traced_parts(traced)[1], *self.parse(args, kwargs)[1]
            return traced.out_tree.unflatten(jaxprs.evaluate(traced.jaxpr, *operands))

        return jits.jit(plain, self._for_jax)
