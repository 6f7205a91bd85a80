"""`on`: the decorator and the block.

    with on("cpu"):       # Resolves the target, and opens a `Scope` with that tag.
        y = jnp.sin(x)

The decorator does the same around each call, and then sends an eager call's results home.
"""

import difflib
import functools
import inspect
import types
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any, ParamSpec, TypeVar

import jax

from devplace._core import overrides, targets
from devplace._core.errors import Source, error
from devplace._core.primitives import python_p
from devplace._core.tags import UNSUPPORTED, Tag
from devplace._core.targets import Target
from devplace._on.blocks import OpenBlocks
from devplace._on.returns import home_of, send_home
from devplace._on.scope import Scope, site_of
from devplace._run.execute import bridge

P = ParamSpec("P")
R = TypeVar("R")


_LAZY = types.GeneratorType, types.CoroutineType, types.AsyncGeneratorType

_NEEDS_VALUES = jax.errors.TracerArrayConversionError, jax.errors.ConcretizationTypeError
_NOJIT = (
    "\n\ndevplace.on places JAX operations, and the code in it is still traced. To run NumPy, SciPy"
    " or other Python on real values, wrap that function in devplace.nojit."
)

_open_blocks = OpenBlocks[Scope]()


class on:
    """Run a function or a block on a target, wherever it is called from. Derivatives run there too.

    ```python
    @devplace.on("cpu")
    def pinv(x):
        return jnp.linalg.pinv(x)

    with devplace.on("cpu", only="svd"):
        jnp.linalg.lstsq(w, x)
    ```

    This is not `jit`: the Python runs at every call, and only executables are cached. Annotations
    nest, and the innermost that applies wins. Eagerly, what a block makes stays on the target,
    uncommitted, and a decorated function sends the arrays that it returns home.

    **Arguments:**

    - `target`: `"cpu"`, `"gpu"`, `"gpu:1"`, any other backend with an optional local index,
        `"default"` for JAX's current default device, `"home"` for wherever unannotated work runs,
        a `jax.Device` or a `Mesh`. Of alternatives such as `"gpu:1|gpu|cpu"`, the first that exists
        is taken.
    - `only`: a name or several, to place just those and leave the rest where it was. A name is a
        primitive (`"svd"`), a function of `jax.numpy.linalg` or `jax.scipy` (`"solve"`), a
        `jax.named_scope`, a dtype (`"float64"`) for the operations that read or make it,
        or `"unsupported"` for whatever the enclosing device cannot compile.
    - `backward`: another target, for the backward pass. Residuals are sent to it, not recomputed.
        For the decorator only, and for reverse mode only.
    - `residuals`: a target on which the values that the region saves for its backward pass wait.
        Each is fetched right before it is read. A plain `jax.jit` cannot do this.
    """

    def __init__(
        self,
        target: Target,
        *,
        only: str | Iterable[str] | None = None,
        backward: Target | None = None,
        residuals: Target | None = None,
    ) -> None:
        targets.check(target)
        for other in (backward, residuals):
            if other is not None:
                targets.check(other)
        self._target, self._only, self._backward = target, _names(only), backward
        self._residuals = residuals

    def __call__(self, fun: Callable[P, R]) -> Callable[P, R]:
        refuse_lazy(fun, "on")
        origin = Source.here().detached()

        # The attributes of a callable object are its own state, which a wrapper should not copy.
        @functools.wraps(fun, updated=functools.WRAPPER_UPDATES if inspect.isfunction(fun) else ())
        def placed(*args: P.args, **kwargs: P.kwargs) -> R:
            given = (*args, *kwargs.values())
            try:
                with self._scope(origin, given) as scope:
                    results, copies = fun(*args, **kwargs), scope.copies
            except _NEEDS_VALUES as failure:
                _point_to_nojit(failure)
                raise
            if scope.seen is not None:
                _warn_unmatched(scope, origin)
            if isinstance(results, _LAZY):
                raise error(
                    "this function returned a generator or coroutine, whose body would run outside"
                    " devplace.on. Return a list, or annotate the functions that it calls."
                )
            return send_home(results, given, scope.tag, copies)

        return placed

    def __enter__(self) -> None:
        if self._backward is not None:
            raise error("backward= needs a function. Use devplace.on(...) as a decorator here.")
        _open_blocks.open(self, self._scope(None, None))

    def __exit__(self, _: object, failure: BaseException | None, __: object) -> None:
        scope = _open_blocks.close(self, failure is not None)
        if isinstance(failure, _NEEDS_VALUES):
            _point_to_nojit(failure)
        if scope.seen is not None and failure is None:
            _warn_unmatched(scope, Source.here())

    def _scope(self, source: Source | None, args: Sequence[object] | None) -> Scope:
        site = bridge.reachable(site_of(self._target, source))
        backward = None if self._backward is None else site_of(self._backward, source)
        residuals = None if self._residuals is None else site_of(self._residuals, source)
        written = overrides.as_written(self._target)
        tag = Tag(site, self._only, backward, written=written, residuals=residuals)
        home = None if args is None else functools.partial(home_of, args, site)
        return Scope(tag, None if self._only is None else set(), home)


def _point_to_nojit(failure: BaseException) -> None:
    """The error stays JAX's own, since libraries catch it to tell whether they are traced."""
    if _NOJIT not in str(failure):
        failure.args = (str(failure) + _NOJIT,)


def _names(only: str | Iterable[str] | None) -> frozenset[str] | None:
    if only is None:
        return None
    names = list(only) if isinstance(only, Iterable) and not isinstance(only, str) else [only]
    if not names or not all(isinstance(name, str) and name.strip() for name in names):
        raise error(f'only= takes a name or a list of names, such as "svd", but got {only!r}.')
    return frozenset(names)


def refuse_lazy(fun: object, api: str) -> None:
    """Refuse what is not a function, and a function whose body would run after it has returned."""
    if not callable(fun):
        raise error(f"devplace.{api} takes a function, but got {fun!r}.")
    kinds = inspect.isgeneratorfunction, inspect.iscoroutinefunction, inspect.isasyncgenfunction
    if any(is_kind(fun) for is_kind in kinds):
        raise error(
            f"devplace.{api} cannot take a generator or coroutine function, whose body runs after"
            " the call has returned. Annotate the functions that it calls."
        )


def _warn_unmatched(scope: Scope, source: Source) -> None:
    seen = scope.seen or set()
    if python_p.name in seen:
        return  # What an uncompiled function does is not known until it runs.
    for name in sorted(set(scope.tag.only or ()) - seen - {UNSUPPORTED}):
        near = difflib.get_close_matches(name.strip().lower(), [*seen, UNSUPPORTED], cutoff=0.4)
        hint = f" The nearest names are {', '.join(map(repr, near))}." if near else ""
        message = (
            f"only={name!r} matched no primitive, function or named scope here, so it places"
            f" nothing, unless a derivative has it.{hint}"
        )
        warnings.warn_explicit(message, UserWarning, *source.line, registry=_warned)


_warned: dict[Any, Any] = {}
