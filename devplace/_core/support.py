"""What a backend can run. It is asked by trial, so no list is kept here.

JAX may refuse to lower an operation for a platform, and a backend's own compiler may refuse what
JAX has lowered. Compiling is the slower question, so it is asked once for each kind of operation,
and for many kinds in one program: a backend that lacks nothing compiles that one program.

    eqns = [*operations(jax.make_jaxpr(jax.scipy.linalg.schur)(a).eqns)]
    unsupported(eqns, gpu)    # The position of `schur` among them.
"""

import contextlib
import enum
from collections.abc import Hashable, Iterable, Iterator, Sequence

import jax
import numpy as np
from jax import lax
from jax.stages import Lowered

from devplace._compat import jaxprs, standin, traces
from devplace._compat.types import Array, Aval, Device, Eqn, Jaxpr
from devplace._core import avals, survey, targets
from devplace._core.cache import Cache
from devplace._core.operations import Kind, named
from devplace._core.sites import Site
from devplace._core.tags import UNSUPPORTED, Tag

_answers = Cache(4096)
_compiled_kinds = Cache(16)

_HOLD_BODIES = named(Kind.LOOP, Kind.BRANCH, Kind.CALL) | {"shard_map"}


def operations(eqns: Iterable[Eqn]) -> Iterator[Eqn]:
    """The equations that compute, from inside any calls and control flow."""
    for eqn in eqns:
        if eqn.primitive.name in _HOLD_BODIES or jaxprs.call_body(eqn):
            yield from operations(inner for body in survey.bodies(eqn) for inner in body.eqns)
        else:
            yield eqn


def runs_everywhere(jaxpr: Jaxpr) -> bool:
    """Whether every backend of this process can run all of a jaxpr."""
    backends = {site.platform: site for site in targets.local_sites()}.values()
    eqns = list(operations(jaxpr.eqns))
    return not any(unsupported(eqns, site) for site in backends)


def unsupported(eqns: Sequence[Eqn], site: Site) -> set[int]:
    """The positions of the equations that a site cannot run."""
    refused, kinds = set(), {}
    for i, eqn in enumerate(eqns):
        has_dtypes = all(can_hold(site, aval) for aval in jaxprs.types_in(eqn))
        if not (has_dtypes and _lowers(eqn, site.platform)):
            refused.add(i)
        elif _is_for_the_compiler(eqn, site):
            kinds[i] = _kind(eqn)
    verdicts = _compiled_kinds.get(site.platform, dict[Hashable, bool])
    new = {kind: eqns[i] for i, kind in kinds.items() if kind not in verdicts}
    verdicts.update(zip(new, _each_compiles([*new.values()], site.platform), strict=True))
    return refused | {i for i, kind in kinds.items() if not verdicts[kind]}


def can_hold(site: Site, aval: Aval) -> bool:
    """Whether a site has the dtype of a value."""
    if site.is_cpu or not avals.has_whole_bytes(aval):
        return True

    def attempt() -> bool:
        twice = jax.jit(lambda x: lax.concatenate([x, x], 0))
        with _trial(site.platform, avals.is_wide(aval)):
            lowered = twice.trace(jax.ShapeDtypeStruct((2,), aval.dtype)).lower()
            return _is_accepted(lowered)

    is_here = _device_of(site.platform) is not None
    return not is_here or _answers.get((site.platform, aval.dtype), attempt)


def keeps_away(tag: Tag, site: Site, aval: Aval) -> bool:
    """Whether a site lacks the dtype of a value, and a tag's `only` covers that dtype."""
    names = {UNSUPPORTED, str(getattr(aval, "dtype", ""))}
    return not names.isdisjoint(tag.only or ()) and not can_hold(site, aval)


def _is_for_the_compiler(eqn: Eqn, site: Site) -> bool:
    """The CPU compiles whatever JAX lowers for it, but may lack the handler of an FFI call."""
    is_worth_asking = not site.is_cpu or eqn.primitive.name == "ffi_call"
    is_safe = not eqn.effects and all(map(avals.has_whole_bytes, jaxprs.types_in(eqn)))
    return is_worth_asking and is_safe and _device_of(site.platform) is not None


def _kind(eqn: Eqn) -> Hashable:
    """An equation without its sizes."""

    def form(param: object) -> Hashable:
        if isinstance(param, tuple):
            return tuple(map(form, param))
        return str(param if isinstance(param, str | bool | enum.Enum | np.dtype) else type(param))

    types = tuple((aval.dtype, avals.size(aval) == 0) for aval in jaxprs.types_in(eqn))
    return eqn.primitive, types, form(tuple(eqn.params.items()))


def _device_of(platform: str) -> Device | None:
    """A device of this process to ask. Under `jax.export` there may be none."""

    def find() -> Device | None:
        return next((s.devices[0] for s in targets.local_sites() if s.platform == platform), None)

    return _answers.get(platform, find)


@contextlib.contextmanager
def _trial(platform: str, x64: bool) -> Iterator[None]:
    with traces.top_level(), jax.enable_x64(x64), jax.default_device(_device_of(platform)):
        yield


def _lowered(eqns: Sequence[Eqn], platform: str) -> Lowered:
    """One program of these equations, each with operands of its own."""

    def trial(*operands: Sequence[Array]) -> list[list[Array]]:
        pairs = zip(eqns, operands, strict=True)
        return [jaxprs.apply(eqn.primitive, args, eqn.params) for eqn, args in pairs]

    with _trial(platform, any(avals.is_wide(a) for eqn in eqns for a in jaxprs.types_in(eqn))):
        traced = jax.jit(trial).trace(*([avals.unsharded(v.aval) for v in e.invars] for e in eqns))
        return traced.lower(lowering_platforms=None if _device_of(platform) else (platform,))


def _lowers(eqn: Eqn, platform: str) -> bool:
    """Some lowering rules refuse only some operands, so this trial has the equation's own types."""
    name, device = eqn.primitive.name, _device_of(platform)
    if name == "ffi_call" and device and standin.owns(device):
        return False  # It would find the CPU's handlers, which a real accelerator does not.
    is_callback = "callback" in name or name == "debug_print"
    if not (is_callback or (jaxprs.has_platform_rule(eqn.primitive) and not eqn.effects)):
        return True

    def failure(platform: str) -> type[Exception] | None:
        try:
            _lowered([eqn], platform)
        except (NotImplementedError, TypeError, ValueError) as cause:
            return type(cause)
        return None

    def attempt() -> bool:
        found = failure(platform)
        if found is None or issubclass(found, NotImplementedError):
            return found is None
        # If the CPU fails too, the equation needs its surroundings, such as a mesh.
        return failure("cpu") is not None

    # The parameters of a callback hold the user's function, which must not be kept alive.
    exact = name if is_callback else (tuple(jaxprs.types_in(eqn)), tuple(eqn.params.items()))
    return _answers.get((platform, eqn.primitive, exact), attempt)


def _each_compiles(eqns: Sequence[Eqn], platform: str) -> list[bool]:
    """Compile the equations together, and if that fails, each half of them."""
    if not eqns:
        return []
    try:
        if _is_accepted(_lowered(eqns, platform)):
            return [True] * len(eqns)
        alone = False
    except NotImplementedError:
        alone = False
    except (TypeError, ValueError):
        alone = True  # It needs its surroundings; the platform is not at fault.
    if len(eqns) == 1:
        return [alone]
    half = len(eqns) // 2
    return _each_compiles(eqns[:half], platform) + _each_compiles(eqns[half:], platform)


def _is_accepted(lowered: Lowered) -> bool:
    try:
        lowered.compile()
    except jax.errors.JaxRuntimeError as failure:
        return "RESOURCE_EXHAUSTED" in str(failure)
    return True
