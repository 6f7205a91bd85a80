"""A cache that `jax.clear_caches()` empties and that keeps nothing of the user's alive."""

import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from typing import Any, TypeVar

from devplace._compat import traces

T = TypeVar("T")


class Cache:
    """The most recently used entries. Each also goes when any of its owners is collected."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._entries: OrderedDict[Hashable, tuple[Any, object]] = OrderedDict()
        traces.clear_with_jax(self)

    def get(self, key: Hashable, build: Callable[[], T], owners: Sequence[object] = ()) -> T:
        """The entry for a key and these very owners, which it must not refer to."""
        key, entries = (key, *map(id, owners)), self._entries
        # Other threads and the collector may remove any entry at any time.
        try:
            entries.move_to_end(key)
            return entries[key][0]
        except KeyError:
            pass
        value = build()
        entries[key] = value, [weakref.ref(o, lambda _: entries.pop(key, None)) for o in owners]
        if len(entries) > self._limit:
            with suppress(KeyError):
                entries.popitem(last=False)
        return value

    def cache_clear(self) -> None:
        self._entries.clear()


class Shared:
    """Objects by key, for as long as something else holds them."""

    def __init__(self) -> None:
        self._entries: weakref.WeakValueDictionary[object, Any] = weakref.WeakValueDictionary()
        traces.clear_with_jax(self)

    def get(self, key: object, build: Callable[[], T]) -> T:
        found = self._entries.get(key)
        return self._entries.setdefault(key, build()) if found is None else found

    def cache_clear(self) -> None:
        self._entries.clear()
