"""`override`: a caller's last word on the targets that a library names.

with devplace.override({"cpu": "gpu:1"}):
    devplace.on("cpu")(f)(x)    # `renamed("cpu")` is "gpu:1" here, so `f` runs there.
"""

import contextlib
import functools
import os
from collections.abc import Iterator, Mapping
from typing import TypeVar

import jax

from devplace._compat import hooks
from devplace._core import targets
from devplace._core.errors import error
from devplace._core.targets import Target

Written = TypeVar("Written", bound=Target)
Renamings = tuple[tuple[Target, Target], ...]

_VARIABLE = "DEVPLACE_OVERRIDE"

# A user context is part of JAX's cache keys, so a jitted function is traced again under a new one.
_renamings = jax.make_user_context(())


def override(mapping: Mapping[Written, Target]) -> "contextlib._GeneratorContextManager[None]":
    """A block, or a decorator, in which some targets stand for others.

    ```python
    with devplace.override({"cpu": "home"}):  # Turns off every on("cpu") inside.
        loss(w, x)
    ```

    It applies to `on`, `transfer` and `jit(device=...)`. A target is matched by the device that it
    names, so `"cpu"` matches `"cpu:0"` and that `jax.Device`, but `"home"` and `"default"` match
    only themselves. It is renamed once, so two targets can be swapped.

    An inner block adds to an outer one, and both add to the environment variable
    `DEVPLACE_OVERRIDE="cpu=home,gpu:1=gpu:0"`. Custom derivative rules and `nojit` functions run
    later than their call, and get the overrides that were around that call.
    """
    if not isinstance(mapping, Mapping):
        raise error(f'override takes a mapping such as {{"cpu": "home"}}, but got {mapping!r}.')
    for target in (*mapping, *mapping.values()):
        targets.check(target)
        if isinstance(target, str) and not targets.is_well_formed(target):
            raise error(f"override got {target!r}, but {targets.FORM}.")
    return _renaming({targets.plain(old): targets.plain(new) for old, new in mapping.items()})


@contextlib.contextmanager
def _renaming(names: dict[Target, Target]) -> Iterator[None]:
    hooks.wrap_custom_rules(_for_later)
    outer = [(old, new) for old, new in current() if old not in names]
    with _renamings((*outer, *names.items())):
        yield


def current() -> Renamings:
    """What the open `override` blocks rename."""
    return _renamings.value


def exactly(renamings: Renamings) -> contextlib.AbstractContextManager[None]:
    """A block with these renamings in place of the current ones."""
    return _renamings(renamings)


def _for_later() -> hooks.Wrap | None:
    """A decorator that opens the current overrides again, if there are any."""
    return _renaming(dict(current())) if current() else None


def renamed(target: Target) -> Target:
    """What a target stands for here. Each of several alternatives is renamed by itself."""
    text, pairs = os.environ.get(_VARIABLE), _renamings.value
    if not (text or pairs):
        return target
    names = {targets.identity(old): new for old, new in (*_parse(text or "").items(), *pairs)}
    written = targets.plain(target)
    if (key := targets.identity(written)) in names or not isinstance(written, str):
        return names.get(key, target)
    choices = [names.get(targets.identity(choice), choice) for choice in written.split("|")]
    if choices == written.split("|"):
        return target
    if all(isinstance(choice, str) for choice in choices):
        return "|".join(map(str, choices))
    return next(c for c in choices if not isinstance(c, str) or targets.find(c))


def as_written(target: Target) -> str | None:
    """A target's own name, if it is being renamed. A plan's reasons show it."""
    if renamed(target) is target:
        return None
    return str(targets.plain(target)) if isinstance(target, str) else targets.resolve(target).name


@functools.lru_cache(4)
def _parse(text: str) -> dict[Target, Target]:
    names: dict[Target, Target] = {}
    for entry in filter(str.strip, text.split(",")):
        old, _, new = entry.partition("=")
        if not (targets.is_well_formed(old) and targets.is_well_formed(new)):
            raise error(
                f"{_VARIABLE} holds {entry.strip()!r}, which does not rename one target to another."
                f' Write it as {_VARIABLE}="cpu=home,gpu:1=gpu:0".'
            )
        names[targets.plain(old)] = targets.plain(new)
    return names
