"""A step counter for long fits, displayed only if standard error is a terminal."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from tqdm import tqdm

_DELAY = 2.0  # seconds before the counter is displayed
_BAR: ContextVar[Any] = ContextVar("bar", default=None)


@contextmanager
def track_progress(disable: bool = False) -> Iterator[None]:
    """Count steps in this context. The outermost call's ``disable`` applies to nested calls."""
    if _BAR.get() is not None:
        yield
        return
    template = "{desc}: step {n} [{elapsed}]"
    bar = tqdm(bar_format=template, delay=_DELAY, disable=disable or None, leave=False, miniters=1)
    with bar:
        token = _BAR.set(bar)
        try:
            yield
        finally:
            _BAR.reset(token)


def report_step(stage: str) -> None:
    """Increment the active counter, if any, and label it with ``stage``."""
    bar = _BAR.get()
    if bar is not None:
        bar.set_description_str(stage, refresh=False)
        bar.update()
