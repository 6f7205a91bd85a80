"""The trace behind `on`. It sends each operation through `placed`, and has no tracers."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax

from devplace._compat import jaxprs, sources, traces
from devplace._core import overrides, survey, targets
from devplace._core.cache import Cache
from devplace._core.errors import Source, explaining_recursion
from devplace._core.primitives import anchor_p, placed_p, transfer_p
from devplace._core.program import Program
from devplace._core.sites import HOME, Location, Site
from devplace._core.surgery import lift_variables
from devplace._core.survey import Trait
from devplace._core.tags import Tag
from devplace._core.targets import Target
from devplace._mark import merge
from devplace._mark.returns import return_p
from devplace._run import homes

_operations = Cache(4096)
_ABOUT_PLACEMENT = {
    "device_put",
    "sharding_constraint",
    "reshard",
    "pvary",
    transfer_p.name,
    anchor_p.name,
}


Home = Callable[[], Location | None]
"""Finds the home of an eager call of a decorated function, if its arguments agree on one."""


@contextlib.contextmanager
def scope(tag: Tag, seen: set[str] | None = None, home: Home | None = None) -> Iterator[None]:
    """Place the operations of a block. `seen` collects the names that `only` could have used."""
    with traces.set_current(_Scope(traces.current(), tag, seen, home)), traces.intercepting(True):
        yield


def site_of(target: Target, source: Source | None = None) -> Site:
    """The site that an annotation's target names here, after any `override`.

    Eagerly no call surrounds the operations, so inside another annotation `"home"` is settled
    now: it is the home of the outermost decorated function, or else JAX's default device.
    """
    site = targets.resolve(overrides.renamed(target), source)
    if site is not HOME or traces.is_staging():
        return site
    scopes = [trace for trace in traces.enclosing(traces.current()) if isinstance(trace, _Scope)]
    if all(outer._tag.site is HOME for outer in scopes):
        return HOME
    found = (outer.home() for outer in reversed(scopes) if outer.home)
    return (next(found, None) or homes.choose([])).site


class _Scope(traces.Trace):
    def __init__(self, parent: Any, tag: Tag, seen: set[str] | None, home: Home | None) -> None:
        super().__init__()
        self.parent_trace, self._tag, self._seen, self.home = parent, tag, seen, home
        traces.pose_as(self, parent)

    @contextlib.contextmanager
    def _outside(self) -> Iterator[None]:
        with (
            traces.set_current(self.parent_trace),
            traces.intercepting(isinstance(self.parent_trace, _Scope)),
        ):
            yield

    def process_primitive(
        self, primitive: Any, args: Sequence[Any], params: dict[str, Any], /
    ) -> Any:
        with self._outside():
            if primitive is return_p and params["home"] and self._tag.only is None:
                return args[0]
            types = tuple(map(jax.typeof, args))
            with explaining_recursion:
                results = self._bind(primitive, args, types, params)
            if self._tag.only is None and any(map(jaxprs.is_ref, types)):
                # JAX commits what is read from a Ref, which would draw later work to the target.
                return [*map(_loose, results)] if primitive.multiple_results else _loose(results)
            return results

    def _bind(
        self, primitive: Any, args: Sequence[Any], types: tuple[Any, ...], params: dict[str, Any]
    ) -> Any:
        if _is_operation(primitive, types, params):
            program, variables = self._program(primitive, types, params)
            if program is not None:
                results = program(*variables, *args)
                return results if primitive.multiple_results else results[0]
        with self._creating():
            return primitive.bind_with_trace(self.parent_trace, args, types, params)

    def _creating(self) -> Any:
        """A context in which arrays made from host data land on the target."""
        lands = self._tag.only is None and self.parent_trace is traces.eval_trace
        lands = lands and self._tag.site.is_local
        return jax.default_device(self._tag.site.handle) if lands else contextlib.nullcontext()

    def _tag_here(self) -> Tag:
        """The tag, which is total inside a named scope that it names."""
        tag, names = self._tag, sources.scope_names(sources.current_name_stack())
        if self._seen is not None:
            self._seen.update(names)
        is_named = tag.only is not None and not tag.only.isdisjoint(names)
        return dataclasses.replace(tag, matched=True) if is_named else tag

    def _program(
        self, primitive: Any, types: tuple[Any, ...], params: dict[str, Any]
    ) -> tuple[Program | None, list[Any]]:
        """One operation under the tag, or None if the tag has nothing to say about it."""
        tag = self._tag_here()
        program, variables = _operation(primitive, types, params, tag)
        if self._seen is not None:
            contents = survey.survey(program.jaxpr)
            self._seen.update(contents.primitives, contents.scopes)
        if not tag.is_total:
            contents = survey.survey(program.jaxpr)
            if not (contents.may_match(tag) or Trait.PLACED in contents.traits):
                return None, []
        elif primitive is placed_p and _is_total(params["program"].tag):
            return None, []  # The innermost annotation wins.
        return program, variables

    def stage_value(self, value: Any) -> Any:
        with self._outside(), self._creating():
            return self.parent_trace.stage_value(value)

    def cur_qdd(self, x: Any) -> Any:
        return self.parent_trace.cur_qdd(x)

    def _hand_over(
        self, primitive: Any, funs: Sequence[Any], args: Sequence[Any], params: dict[str, Any]
    ) -> Any:
        """Give the parent a call whose functions it may run now or later, each in this scope."""
        tag, seen = self._tag_here(), self._seen
        # The third function of a `custom_vjp` is the backward pass.
        tags = (tag, tag, tag.transposed())
        if tag.backward is not None and len(funs) == 3:
            tags = (tag, dataclasses.replace(tag, backward=None), tag.transposed())
        placed = tuple(
            traces.within(f, functools.partial(scope, r, seen))
            for f, r in zip(funs, tags, strict=False)
        )
        merge.watch(self.parent_trace)
        with self._outside():
            types = tuple(map(jax.typeof, args))
            results = primitive.bind_with_trace(
                self.parent_trace, args, types, dict(params, subfuns=placed)
            )
        if len(funs) > 1 and tag.is_total:
            results = list(results)
            merge.note_custom_call(results)
        return results

    def process_custom_jvp_call(
        self, primitive: Any, fun: Any, jvp: Any, args: Any, /, **params: Any
    ) -> Any:
        return self._hand_over(primitive, (fun, jvp), args, params)

    def process_custom_vjp_call(
        self, primitive: Any, fun: Any, fwd: Any, bwd: Any, args: Any, /, **params: Any
    ) -> Any:
        return self._hand_over(primitive, (fun, fwd, bwd), args, params)

    def process_shard_map(self, primitive: Any, fun: Any, args: Any, /, **params: Any) -> Any:
        return self._hand_over(primitive, (fun,), args, params)

    def process_call(self, primitive: Any, fun: Any, args: Any, params: Any, /) -> Any:
        with traces.set_current(self):
            return fun.call_wrapped(*args)


def _loose(x: Any) -> Any:
    return return_p.bind(x, home=None) if isinstance(x, jax.Array) else x


def _is_total(tag: Tag | None) -> bool:
    return tag is not None and tag.is_total


def _is_operation(primitive: Any, types: Sequence[Any], params: dict[str, Any]) -> bool:
    """Whether a primitive computes something, as opposed to saying where a value is."""
    if primitive.name in _ABOUT_PLACEMENT or primitive is return_p or primitive.ref_primitive:
        return False
    return not any(aval.is_high for aval in types)


def _operation(
    primitive: Any, types: tuple[Any, ...], params: dict[str, Any], tag: Tag
) -> tuple[Program, list[Any]]:
    """The program of one operation, and the `Ref`s that it closes over."""
    owners: list[Any] = []

    def disowned(param: Any) -> Any:
        if jaxprs.is_jaxpr(param) or isinstance(param, Program):
            owners.append(param)
            return None
        return tuple(map(disowned, param)) if isinstance(param, tuple) else param

    def build() -> tuple[Program, list[Any]]:
        # The cache must not keep a user's jaxpr, and so its tables, alive.
        own = {name: _duplicate(param) for name, param in params.items()}
        jaxpr, variables = lift_variables(jaxprs.trace_operation(primitive, types, own))
        reverse_only = "on(..., backward=...)" if tag.backward else None
        return Program(
            jaxpr, primitive.name, (True,) * len(jaxpr.outvars), tag, reverse_only=reverse_only
        ), variables

    key = (
        primitive,
        types,
        tuple((name, disowned(p)) for name, p in params.items()),
        tag,
        traces.configuration(),
    )
    try:
        hash(key)
    except TypeError:
        return build()
    return _operations.get(key, build, owners)


def _duplicate(param: Any) -> Any:
    if jaxprs.is_jaxpr(param):
        return jaxprs.duplicate(param)
    if isinstance(param, Program):
        return dataclasses.replace(param)
    if isinstance(param, tuple) and any(map(jaxprs.is_jaxpr, param)):
        return (
            tuple(map(_duplicate, param))
            if type(param) is tuple
            else type(param)(*map(_duplicate, param))
        )
    return param
