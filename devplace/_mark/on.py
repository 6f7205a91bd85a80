"""`on`: the decorator and the block."""

import contextlib
import difflib
import functools
import inspect
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any, ParamSpec, TypeVar

import jax

from devplace._compat import traces
from devplace._core import overrides, sites, targets
from devplace._core.errors import PlacementError, Source, error
from devplace._core.sites import Location, Site
from devplace._core.tags import UNSUPPORTED, Tag
from devplace._core.targets import Target
from devplace._mark.returns import return_p
from devplace._mark.scope import scope, site_of
from devplace._run import bridge, homes

P = ParamSpec("P")
R = TypeVar("R")


class _OpenBlocks(threading.local):
    def __init__(self) -> None:
        self.stack: list[contextlib.AbstractContextManager[None]] = []


_open_blocks = _OpenBlocks()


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
        primitive (`"svd"`), a `jax.named_scope`, or `"unsupported"` for whatever the enclosing
        device cannot compile.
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

        @functools.wraps(fun, updated=() if _is_object(fun) else functools.WRAPPER_UPDATES)
        def placed(*args: P.args, **kwargs: P.kwargs) -> R:
            with self._block(origin, (args, kwargs)) as tag:
                results = fun(*args, **kwargs)
            return _send_home(results, (args, kwargs), tag)

        return placed

    def __enter__(self) -> None:
        if self._backward is not None:
            raise error("backward= needs a function. Use devplace.on(...) as a decorator here.")
        block: Any = self._block(None)
        block.__enter__()
        _open_blocks.stack.append(block)

    def __exit__(self, *exception: Any) -> None:
        _open_blocks.stack.pop().__exit__(*exception)

    @contextlib.contextmanager
    def _block(self, source: Source | None, args: object = None) -> Iterator[Tag]:
        device = bridge.reachable(site_of(self._target, source))
        backward = None if self._backward is None else site_of(self._backward, source)
        residuals = None if self._residuals is None else site_of(self._residuals, source)
        written = overrides.as_written(self._target)
        tag = Tag(device, self._only, backward, written=written, residuals=residuals)
        seen: set[str] | None = None if self._only is None else set()
        home = None if args is None else functools.partial(_home_of, args, device)
        with scope(tag, seen, home):
            yield tag
        if self._only is not None and seen is not None:
            _warn_unmatched(self._only - seen - {UNSUPPORTED}, seen, source or Source.here())


def _is_object(fun: Any) -> bool:
    """Whether a callable's attributes are its own state, which a wrapper should not copy."""
    return not inspect.isfunction(fun)


def _names(only: str | Iterable[str] | None) -> frozenset[str] | None:
    if only is None:
        return None
    names = list(only) if isinstance(only, Iterable) and not isinstance(only, str) else [only]
    if not names or not all(isinstance(name, str) and name.strip() for name in names):
        raise error(f'only= takes a name or a list of names, such as "svd", but got {only!r}.')
    return frozenset(names)


def refuse_lazy(fun: Any, api: str) -> None:
    """Refuse what is not a function, and a function whose body would run after it has returned."""
    if not callable(fun):
        raise error(f"devplace.{api} takes a function, but got {fun!r}.")
    kinds = inspect.isgeneratorfunction, inspect.iscoroutinefunction, inspect.isasyncgenfunction
    if any(is_kind(fun) for is_kind in kinds):
        raise error(
            f"devplace.{api} cannot take a generator or coroutine function, whose body runs after"
            " the call has returned. Annotate the functions that it calls."
        )


def _warn_unmatched(names: frozenset[str], seen: set[str], source: Source) -> None:
    for name in sorted(names):
        near = difflib.get_close_matches(name.strip().lower(), [*seen, UNSUPPORTED], cutoff=0.4)
        hint = f" The nearest names are {', '.join(map(repr, near))}." if near else ""
        message = (
            f"only={name!r} matched no primitive or named scope here, so it places nothing, unless"
            f" a derivative has it.{hint}"
        )
        warnings.warn_explicit(message, UserWarning, *source.line, registry=_warned)


_warned: dict[Any, Any] = {}


def _home_of(args: object, target: Site) -> Location | None:
    locations = [sites.locate(traces.concrete(x)) for x in jax.tree.leaves(args)]
    try:
        return homes.choose(locations, (target,))
    except PlacementError:
        return None


def _send_home(results: Any, args: Any, tag: Tag) -> Any:
    if inspect.isgenerator(results) or inspect.iscoroutine(results):
        raise error(
            "this function returned a generator or coroutine, whose body would run outside"
            " devplace.on. Return a list, or annotate the functions that it calls."
        )
    # An object that the caller passed in goes back as itself, not rebuilt.
    given = {id(x) for x in (*args[0], *args[1].values())}
    leaves, tree = jax.tree.flatten(
        results, is_leaf=lambda x: id(x) in given and not isinstance(x, tuple)
    )
    arrays = {i: traces.concrete(x) for i, x in enumerate(leaves) if isinstance(x, jax.Array)}
    if all(x is None for x in arrays.values()):
        return results
    home = _home_of(args, tag.site)
    if home is None:
        return results  # Without one home, uncommitted results mix with all of the arguments.
    moved = list(leaves)
    for i, x in arrays.items():
        if x is not None and (leaves[i] is not x or sites.locate(x) != home):
            moved[i] = return_p.bind(leaves[i], home=home)
    changed = any(new is not old for new, old in zip(moved, leaves, strict=True))
    return jax.tree.unflatten(tree, moved) if changed else results
