"""The layer behind `on`. It turns each operation into a program that carries the tag.

with on("cpu"):
    y = jnp.sin(x)      # Binds placed[on("cpu") { sin }] in place of sin.
"""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence

import jax

from devplace._compat import hooks, jaxprs, jits, sources, traces, transforms
from devplace._compat.types import Array, Aval, Jaxpr, Params, Primitive
from devplace._core import avals, overrides, sites, support, survey, targets
from devplace._core.cache import Cache
from devplace._core.errors import Source, explaining_recursion
from devplace._core.operations import Kind, named
from devplace._core.primitives import anchor_p, placed_p, python_p, transfer_p
from devplace._core.program import Program
from devplace._core.sites import HOME, Location, Site
from devplace._core.survey import Trait
from devplace._core.tags import UNSUPPORTED, Tag
from devplace._core.targets import Target
from devplace._on import binds, merge, pullbacks, residuals
from devplace._on.binds import Operation
from devplace._on.layers import Function, Layer, Results, Shortcut
from devplace._on.returns import Copies, fetch_p, operands_to_fetch, return_p
from devplace._run import homes, launch

Home = Callable[[], Location | None]
"""Finds the home of an eager call of a decorated function, if its arguments agree on one."""

_MOVES = {transfer_p, anchor_p, return_p, fetch_p}
_COMPUTE_NOTHING = named(Kind.PLACEMENT)
_MAKE_BOXES = {"new_box", "new_log"}

_shortcuts = Cache(64)


class Scope(Layer):
    """Places the operations that run while it is open.

    `seen` collects the names that `only` could have used.
    """

    tag: Tag

    def __init__(self, tag: Tag, seen: set[str] | None = None, home: Home | None = None) -> None:
        super().__init__()
        self.tag, self.seen, self.home = tag, seen, home
        self.copies = Copies()
        self.origin = object()
        """The same for a scope and for those that run the rules of the calls that it saw."""

    def prepare(self) -> None:
        hooks.before_lowering(_inside_open_scopes, _has_regions)
        hooks.after_linearizing(_reopening_scopes)
        # The innermost annotation wins, so those around this one need not see the operation.
        is_watched = any(isinstance(s, Scope) and s.seen is not None for s in self.outer)
        # A shortcut would also pass by JAX's check for reused keys, and by `note_transferred`.
        is_watched |= jax.config.jax_debug_key_reuse or self.tag.site.is_mesh
        # And by a budget, which is about accelerators.
        is_watched |= not self.tag.site.is_cpu and any(layer.options for layer in self.outer)
        if self.is_eager and self.tag.only is None and not is_watched:
            self.shortcuts = _shortcuts.get(self.tag, lambda: Cache(4096))

    def __exit__(self, *_: object) -> None:
        super().__exit__()
        self.copies, self.home = Copies(), None

    def place(self, primitive: Primitive, args: Sequence[Array], params: Params) -> Results:
        types = tuple(map(jax.typeof, args))
        home = params["home"] if primitive is return_p else None
        if home and (self.tag.only is None or support.keeps_away(self.tag, home.site, types[0])):
            return args[0]
        with explaining_recursion:
            results = self._place(primitive, args, types, params)
        if self.tag.site.is_mesh and _transfers(primitive, params):
            self.copies.note_transferred(jax.tree.leaves(results))
        if self.tag.only is None and any(map(jaxprs.is_ref, types)):
            # JAX commits what is read from a Ref, which would draw later work to the target.
            return jax.tree.map(_uncommitted, results)
        return results

    def _place(
        self, primitive: Primitive, args: Sequence[Array], types: tuple[Aval, ...], params: Params
    ) -> Results:
        if _is_uncompiled(primitive, types, params):
            return self._run_uncompiled(primitive, args, params)
        found = self._operation(primitive, types, params)
        if found is None:
            if primitive is placed_p and self._tag_here().is_total:
                params = residuals.inheriting(params["program"], self.tag).params
            is_ours = primitive in _MOVES or primitive is placed_p
            with contextlib.nullcontext() if is_ours else self._creating(types):
                return self.pass_on(primitive, args, params)
        program, args = found.program, [*found.closed_over, *args]
        # JAX marks a key as used on the array itself, so its check must not be given a copy.
        if not (self.is_staged or jax.config.jax_debug_key_reuse):
            program, far = operands_to_fetch(program, args)
            args = self.copies.of(args, far, self.tag.site)
        results = program(*args)
        return results if primitive.multiple_results else results[0]

    def shortcut(
        self, primitive: Primitive, args: Sequence[Array], params: Params
    ) -> Shortcut | None:
        types, site = tuple(map(jax.typeof, args)), self.tag.site
        if _is_uncompiled(primitive, types, params):
            return None
        with explaining_recursion:
            found = self._operation(primitive, types, params)
        if found is None or found.closed_over or found.program.jaxpr.effects:
            return None
        if any(map(jaxprs.is_ref, types)) or found.program.jaxpr.is_high:
            return None
        program, far = operands_to_fetch(found.program, args)
        with traces.using(traces.eval_trace, False):
            launcher = launch.load(program, self.copies.of(args, far, site))

        def run(scope: Scope, args: Sequence[Array]) -> Results:
            results = launcher(scope.copies.of(args, far, site) if far else args)
            return results if primitive.multiple_results else results[0]

        return run

    def _operation(
        self, primitive: Primitive, types: tuple[Aval, ...], params: Params
    ) -> Operation | None:
        """One operation under the tag, or None if the tag has nothing to say about it."""
        if not _computes(primitive):
            return None
        tag = self._tag_here()
        if any(map(jaxprs.is_box, types)) or primitive.name in _MAKE_BOXES:
            inside = map(survey.survey, jaxprs.in_params(params))
            if not any(tag.is_total or contents.may_come_to_match(tag) for contents in inside):
                return None
        if tag.is_total and primitive is placed_p and _is_total(params["program"].tag):
            self._note(params["program"].jaxpr)
            return None  # The innermost annotation wins.
        found = binds.operation(primitive, types, params, tag, self.is_staged)
        self._note(found.program.jaxpr)
        if not (tag.is_total or self._may_place(found.program, tag)):
            return None
        if primitive is jits.jit_p and not self.is_staged:
            binds.refuse_layouts(params)
        return found

    def _may_place(self, program: Program, tag: Tag) -> bool:
        """Whether a tag with `only` may have something to say about an operation."""
        contents, only = survey.survey(program.jaxpr), tag.only or frozenset()
        if Trait.PLACED in contents.traits or not only.isdisjoint(contents.names):
            return True
        if not self.is_eager:
            # A transformation may make more operations of this one, which the splitter will see.
            return contents.may_come_to_match(tag)
        ask = functools.partial(support.runs_everywhere, program.jaxpr)
        return UNSUPPORTED in only and not program.memo("runs everywhere", ask)

    def _note(self, jaxpr: Jaxpr) -> None:
        if self.seen is not None:
            self.seen.update(survey.survey(jaxpr).names)

    def _tag_here(self) -> Tag:
        """The tag, which is total inside a named scope that it names."""
        if self.tag.only is None:
            return self.tag
        names = survey.labels(sources.current())
        if self.seen is not None:
            self.seen.update(names)
        is_named = not self.tag.only.isdisjoint(names)
        return dataclasses.replace(self.tag, matched=True) if is_named else self.tag

    def _run_uncompiled(
        self, primitive: Primitive, args: Sequence[Array], params: Params
    ) -> Results:
        """A primitive that has only an `impl` is plain Python, whose own operations are placed."""
        tag = self._tag_here()
        if self.seen is not None:
            self.seen.add(primitive.name)
        if primitive.name in (tag.only or ()):
            tag = dataclasses.replace(tag, matched=True)
        if self.is_eager:
            with Scope(tag, self.seen):
                return primitive.impl(*args, **params)
        if self.is_staged or not (tag.is_total and tag.site.is_local):
            return self.pass_on(primitive, args, params)
        with jax.default_device(tag.site.handle):
            arrays = [i for i, x in enumerate(args) if isinstance(x, jax.Array)]
            return self.pass_on(primitive, self.copies.of(args, arrays, tag.site), params)

    def _lands(self, types: Iterable[Aval]) -> bool:
        """Whether arrays of these types that are made from host data belong on the target."""
        tag = self.tag
        if tag.only is None:
            return self.is_eager and tag.site.is_local
        if self.is_staged or not tag.site.is_local:
            return False
        return any(
            str(aval.dtype) in tag.only or support.keeps_away(tag, sites.default(), aval)
            for aval in filter(avals.is_array, types)
        )

    def _creating(self, types: Iterable[Aval]) -> contextlib.AbstractContextManager[object]:
        lands = self._lands(types)
        return jax.default_device(self.tag.site.handle) if lands else contextlib.nullcontext()

    def stage_value(self, value: Array) -> Array:
        if not self.applies or self.is_staged:
            return super().stage_value(value)
        with self._creating([jax.typeof(value)]):
            if not (self.is_eager and self.tag.only is None):
                return super().stage_value(value)
            with traces.using(traces.eval_trace, False):
                return traces.eval_trace.stage_value(value)

    def within(self, funs: Sequence[Function]) -> Sequence[Function]:
        tag = self._tag_here()
        # The third function of a `custom_vjp` is the backward pass.
        forward = dataclasses.replace(tag, backward=None) if len(funs) == 3 else tag
        pairs = zip(funs, (tag, forward, tag.transposed()), strict=False)
        merge.watch(self.parent_trace)
        return [traces.within(fun, functools.partial(self._again, tag)) for fun, tag in pairs]

    def _hand_over(
        self, primitive: Primitive, funs: Sequence[Function], args: Sequence[Array], params: Params
    ) -> Results:
        # No region's rule sees what a `custom_vjp` saves, so that is parked here. But a call that
        # goes into a jaxpr becomes a region there, which parks all that it saves.
        is_parking = self.applies and self.tag.residuals and len(funs) == 3
        if is_parking and not traces.is_stager(_below_layers(self)):
            park = functools.partial(residuals.park, tag=self.tag, is_eager=not self.is_staged)
            unpark = functools.partial(residuals.unpark, tag=self.tag)
            funs, params = transforms.passing_residuals(funs, params, park, unpark)
        results = super()._hand_over(primitive, funs, args, params)
        if len(funs) > 1 and self.applies and self._tag_here().is_total:
            results = list(results)
            merge.note_custom_call(results)
        return results

    def _again(self, tag: Tag) -> "Scope":
        again = Scope(tag, self.seen)
        again.origin, again.copies = self.origin, self.copies if self.is_open else Copies()
        return again


def site_of(target: Target, source: Source | None = None) -> Site:
    """The site that an annotation's target names here, after any `override`.

    Eagerly no call surrounds the operations, so inside another annotation `"home"` is settled
    now: it is the home of the outermost decorated function, or else JAX's default device.
    """
    site = targets.resolve(overrides.renamed(target), source)
    if site is not HOME or traces.is_staging():
        return site
    scopes = _applying(traces.enclosing())
    if all(outer.tag.site is HOME for outer in scopes):
        return HOME
    found = (outer.home() for outer in reversed(scopes) if outer.home)
    return (next(found, None) or homes.choose([])).site


def tags_for(jaxpr: Jaxpr) -> list[Tag]:
    """The open annotations that would place some of a jaxpr if it ran now, the innermost first."""
    scopes = _applying(itertools.takewhile(lambda t: isinstance(t, Layer), traces.enclosing()))
    for scope in scopes:
        scope._note(jaxpr)
    tags = [scope._tag_here() for scope in scopes]
    return [tag for tag in tags if tag.is_total or survey.survey(jaxpr).may_match(tag)]


def _inside_open_scopes(jaxpr: Jaxpr) -> Jaxpr:
    """The jaxpr that a `jax.jit` should lower, if it is asked to inside a block."""
    tags = tags_for(jaxpr)
    if not tags:
        return jaxpr
    program = binds.under(tags, Program(jaxpr, "jit"))
    return jaxprs.named_like(jaxprs.trace(program, jaxpr.in_avals), jaxpr)


def _applying(found: Iterable[traces.Trace]) -> list[Scope]:
    return [trace for trace in found if isinstance(trace, Scope) and trace.applies]


def _below_layers(trace: traces.Trace) -> traces.Trace:
    return next(outer for outer in traces.enclosing(trace) if not isinstance(outer, Layer))


def _transfers(primitive: Primitive, params: Params) -> bool:
    """Whether the user may have said where the results of an operation stay."""
    bodies = [params["program"].jaxpr] if primitive is placed_p else jaxprs.in_params(params)
    if any(Trait.TRANSFERS in survey.survey(body).traits for body in bodies):
        return True
    return primitive is transfer_p or primitive.name == "device_put"


def _has_regions(jaxpr: Jaxpr) -> bool:
    return Trait.PLACED in survey.survey(jaxpr).traits


def _reopening_scopes(linear: Jaxpr) -> Jaxpr:
    """The derivative of work that has just been done, made to run in the blocks around that work.

    Blocks outside a jit do not count: they place its whole call, and its trace outlives them.
    """
    around = itertools.takewhile(lambda t: not traces.is_stager(t), traces.enclosing())
    scopes = [(scope.origin, scope._tag_here()) for scope in _applying(around)]

    @contextlib.contextmanager
    def reopen(is_backward: bool) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            still_open = [s.origin for s in traces.enclosing() if isinstance(s, Scope)]
            for origin, tag in reversed(scopes):
                if origin not in still_open:
                    stack.enter_context(Scope(tag.transposed() if is_backward else tag))
            yield

    return pullbacks.reopening(linear, reopen) if scopes else linear


def _uncommitted(x: Array) -> Array:
    return return_p.bind(x, home=None) if isinstance(x, jax.Array) else x


def _is_total(tag: Tag | None) -> bool:
    return tag is not None and tag.is_total


def _computes(primitive: Primitive) -> bool:
    """Whether a primitive computes something, as opposed to saying where a value is."""
    return not (
        primitive in _MOVES or primitive.name in _COMPUTE_NOTHING or primitive.ref_primitive
    )


def _is_uncompiled(primitive: Primitive, types: Sequence[Aval], params: Params) -> bool:
    if primitive is python_p or not jaxprs.has_only_impl(primitive):
        return False
    is_call = any(True for _ in jaxprs.in_params(params))
    return _computes(primitive) and not (is_call or any(map(jaxprs.is_ref, types)))
