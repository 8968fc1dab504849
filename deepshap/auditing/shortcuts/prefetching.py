"""A lazy `map` whose calls run in threads, ahead of their consumer."""

from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")


def map_ahead(
    function: Callable[[Item], Result],
    items: Iterable[Item],
    thread_count: int,
    prefetch_count: int,
) -> Generator[Result, None, None]:
    """Yield `function` of each item in order. Close the generator to stop its threads.

    Args:
        function: Called in the threads.
        items: Consumed in the caller's thread.
        thread_count: With 0, each call is made when its result is requested.
        prefetch_count: How many results may be computed before they are requested, unless
            `thread_count` is larger.
    """
    if not thread_count:
        yield from map(function, items)
        return
    pending: deque[Future[Result]] = deque()
    with ThreadPoolExecutor(thread_count) as executor:
        for item in items:
            pending.append(executor.submit(function, item))
            if len(pending) > max(prefetch_count, thread_count):
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
