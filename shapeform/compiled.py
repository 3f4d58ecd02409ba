"""JIT compilation with numba. numba is slow to import, so import this module lazily.

numba's cache skips directories that are not writable and raises on a corrupt file. This module
replaces it through private attributes, whose behavior ``tests/test_compiled.py`` checks.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from numba import njit
from numba.core import caching

_OPTIONS: dict[str, Any] = {"fastmath": {"reassoc", "contract", "nsz"}, "error_model": "numpy"}


def _create_reader_class(locator_class: type) -> type:
    """Create a ``FunctionCache`` subclass for ``locator_class`` that needs no write access."""
    locator = type("Locator", (locator_class,), {"ensure_cache_path": lambda self: None})
    implementation = type(
        "Implementation", (caching.CompileResultCacheImpl,), {"_locator_classes": [locator]}
    )
    return type("Reader", (caching.FunctionCache,), {"_impl_class": implementation})


_READER_CLASSES = [_create_reader_class(locator) for locator in caching.CacheImpl._locator_classes]


class _FaultTolerantCache(caching.NullCache):
    """Reads from all of numba's cache directories, and writes to the first that is writable."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._readers: list[Any] = []
        self._writer: Any = None
        # RuntimeError means that no locator applies to the function.
        for reader_class in _READER_CLASSES:
            with suppress(RuntimeError):
                self._readers.append(reader_class(function))
        with suppress(RuntimeError):
            self._writer = caching.FunctionCache(function)

    def load_overload(self, signature: Any, target_context: Any) -> Any:
        for reader in self._readers:
            with suppress(Exception):  # unpickling a corrupt file can raise any exception
                if (overload := reader.load_overload(signature, target_context)) is not None:
                    return overload
        return None

    def save_overload(self, signature: Any, overload: Any) -> None:
        if self._writer is None:
            return
        try:
            self._writer.save_overload(signature, overload)
        except Exception:  # saving reads the index file first, so reset a corrupt one
            with suppress(OSError):
                self._writer.flush()
                self._writer.save_overload(signature, overload)


def compile_kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """Decorator: compile ``function`` in nopython mode, with a fault-tolerant disk cache."""
    dispatcher: Any = njit(**_OPTIONS)(function)
    dispatcher._cache = _FaultTolerantCache(function)
    return dispatcher
