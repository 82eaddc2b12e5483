"""Running many small, independent pieces of work on the CPU's cores."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import TypeVar

import torch
from torch import Tensor

from torchmtl.progress import counted

Item = TypeVar("Item")
Result = TypeVar("Result")

MOST_WORKERS = 4  # more would mostly queue for the interpreter's lock


def spread(work: Callable[[Item], Result], items: Iterable[Item], like: Tensor) -> Iterator[Result]:
    """`map(work, items)`, by several workers that share out torch's threads, if `like` is on the CPU.

    Torch would divide every operation among its threads instead, which gains almost nothing on small matrices.
    """
    items, threads = list(items), torch.get_num_threads()
    workers = min(threads, MOST_WORKERS)
    if workers == 1 or len(items) < 2 * workers or not like.is_cpu:
        yield from map(work, counted(items, len(items)))
        return
    graph, inference = torch.is_grad_enabled(), torch.is_inference_mode_enabled()  # both are per thread

    def run(item: Item) -> Result:
        with torch.inference_mode(inference), torch.set_grad_enabled(graph):
            return work(item)

    pool = ThreadPoolExecutor(workers, initializer=_set_threads, initargs=(threads // workers,))
    try:
        yield from counted(pool.map(run, items), len(items))
    finally:
        pool.shutdown(cancel_futures=True)
        torch.set_num_threads(threads)  # the workers' setting is also the default for new threads


@contextmanager
def limited(most: int) -> Iterator[None]:
    """Let torch use at most that many threads, for a run of operations too small to divide further."""
    threads = torch.get_num_threads()
    torch.set_num_threads(min(threads, most))
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def _set_threads(count: int) -> None:
    torch.get_num_threads()  # a thread's first call would reset the count
    torch.set_num_threads(count)
