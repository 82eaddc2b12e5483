"""One line on a terminal that says what a long call is doing. Quick calls, and other streams, get nothing."""

from __future__ import annotations

import shutil
import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar

DELAY = 2.0  # seconds before the line appears
_REFRESH = 0.25

Item = TypeVar("Item")

_stages: ContextVar[list[str] | None] = ContextVar("stages", default=None)


@contextmanager
def stage(name: str) -> Iterator[None]:
    """Name the work of a block or a function. The outermost stage owns the line, and clears it at its end."""
    if (stages := _stages.get()) is not None:
        depth = len(stages)
        stages.append(name)
        try:
            yield
        finally:
            del stages[depth:]
        return
    if not (sys.stderr and sys.stderr.isatty()):
        yield
        return
    token, finished = _stages.set(stages := [name]), threading.Event()
    painter = threading.Thread(target=_paint, args=(stages, finished), daemon=True)
    painter.start()
    try:
        yield
    finally:
        finished.set()
        painter.join()
        _stages.reset(token)


def counted(items: Iterable[Item], total: int) -> Iterator[Item]:
    """The items, with the share of them that is done shown after the present stage's name."""
    stages = _stages.get()
    if not stages or total < 2 or stages[-1].endswith("%"):  # an outer loop is counting already
        yield from items
        return
    name, at = stages[-1], len(stages) - 1
    try:
        for done, item in enumerate(items):
            stages[at] = f"{name} {done / total:.0%}"
            yield item
    finally:
        if at < len(stages):
            stages[at] = name


def _paint(stages: list[str], finished: threading.Event) -> None:
    """In a thread of its own, so that the clock runs during one long operation too."""
    if finished.wait(DELAY):
        return
    from tqdm import tqdm

    columns, rows = shutil.get_terminal_size()  # tqdm hides its line on a terminal that states no size
    with tqdm(desc=stages[0], bar_format="{desc} [{elapsed}]", leave=False, ncols=columns - 1, nrows=rows) as line:
        line.start_t -= DELAY
        while True:
            line.set_description_str(": ".join(list(stages)))
            if finished.wait(_REFRESH):
                return
