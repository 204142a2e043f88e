"""Thread pools that run independent tensor workloads, with cooperative cancellation."""

import math
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_EXCEPTION, CancelledError, ThreadPoolExecutor, wait
from itertools import count

import torch
from torch import Tensor

_MAX_SINGLE_CORE_THREADS = 4
_POLL_SECONDS = 0.1
CancellationCheck = Callable[[], None]  # called after each unit of work, which it may cancel by raising
type BatchFunction[Result] = Callable[[Tensor, CancellationCheck], Result]


def choose_thread_count(task_count: int) -> int:
    """Return the number of threads for `task_count` independent tasks. The threads divide torch's cores among them.

    One task per core is faster than intra-op parallelism on small tensors, until the threads contend for the GIL. With
    more cores, both the threads and each one's cores grow as the square root: 32 cores run 8 threads of 4.
    """
    core_count = torch.get_num_threads()
    cores_per_thread = 1 if core_count <= _MAX_SINGLE_CORE_THREADS else math.ceil(math.sqrt(core_count / 2))
    return max(1, min(task_count, core_count // cores_per_thread))


def skip_work_units(check_cancelled: CancellationCheck, unit_count: int) -> None:
    """Report `unit_count` units of work as done, for a result that was read from a cache."""
    for _ in range(unit_count):
        check_cancelled()


def map_on_threads[Task, Result](
    function: Callable[[Task, CancellationCheck], Result],
    tasks: Sequence[Task],
    device: torch.device,
    report_progress: Callable[[int], None],
) -> list[Result]:
    """Return `function(task, check_cancelled)` for each of `tasks`, in order.

    `report_progress` is called on this thread with the total number of `check_cancelled` calls. An exception from it or
    from a task cancels the other tasks.
    """
    stopped, unit_counter, completed_units = threading.Event(), count(1), 0

    def check_cancelled() -> None:
        nonlocal completed_units
        if stopped.is_set():
            raise CancelledError
        completed_units = next(unit_counter)

    core_count = torch.get_num_threads()
    thread_count = choose_thread_count(len(tasks)) if device.type == "cpu" else 1
    pool = ThreadPoolExecutor(thread_count, initializer=torch.set_num_threads, initargs=(core_count // thread_count,))
    try:
        running = futures = [pool.submit(function, task, check_cancelled) for task in tasks]
        while running:
            finished, pending = wait(running, _POLL_SECONDS, FIRST_EXCEPTION)
            for future in finished:
                future.result()
            running = list(pending)
            report_progress(completed_units)
        return [future.result() for future in futures]
    finally:
        stopped.set()
        pool.shutdown(cancel_futures=True)
        torch.set_num_threads(core_count)
