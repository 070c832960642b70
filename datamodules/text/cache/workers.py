"""Running a function over chunks of rows on all cores."""

import gc
import multiprocessing
import os
import signal
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import Any, TypeVar

from joblib import cpu_count

from datamodules.errors import InputError
from datamodules.progress import OnBatch

Chunk = TypeVar("Chunk")
Result = TypeVar("Result")

CHUNK_ROWS = 256
ROWS_PER_WORKER = 2048  # for fewer, starting a process does not pay

_function: Callable[[Any], Any]  # in a worker


def map_chunks(
    function: Callable[[Chunk], Result], chunks: Iterable[Chunk], row_count: int, on_progress: OnBatch
) -> Iterator[Result]:
    """Yield the function's result for each chunk of `CHUNK_ROWS`, in order. So the first faulty row is the one named.

    Workers are forked, and so share the tokenizer and the data with this process. That is safe only on Linux:
    elsewhere all runs in this process, on the tokenizer's own threads.
    """
    worker_count = min(cpu_count(), row_count // ROWS_PER_WORKER)
    can_fork = sys.platform == "linux" and not multiprocessing.current_process().daemon
    results = _in_workers(function, chunks, worker_count) if worker_count > 1 and can_fork else map(function, chunks)
    for number, result in enumerate(results, 1):
        if row_count > ROWS_PER_WORKER:
            on_progress(min(number * CHUNK_ROWS, row_count), row_count)
        yield result


def _in_workers(function: Callable[[Chunk], Result], chunks: Iterable[Chunk], worker_count: int) -> Iterator[Result]:
    """Hand out only a few chunks ahead of the results, so that memory does not grow with the data."""
    pending: deque[Future[Result]] = deque()
    pool = ProcessPoolExecutor(worker_count, multiprocessing.get_context("fork"), _start_worker, (function,))
    try:
        for chunk in chunks:
            pending.append(pool.submit(_call, chunk))
            if len(pending) > 2 * worker_count:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    except BrokenProcessPool as error:
        raise InputError("A process that was tokenising has been killed, perhaps for lack of memory.") from error
    finally:
        pool.shutdown(cancel_futures=True)


def _start_worker(function: Callable[[Any], Any]) -> None:
    global _function
    _function = function
    gc.freeze()  # a collection would write to, and so copy, every page that it shares with its parent
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the parent too, which ends the pool
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    threading.Thread(target=_end_with_parent, daemon=True).start()


def _end_with_parent() -> None:
    """End this worker if its parent is killed. It would wait for work for ever, and keep the entry's lock."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)


def _call(chunk: Any) -> Any:
    return _function(chunk)
