import threading

import pytest

from deepshap.auditing.shortcuts.prefetching import map_ahead


@pytest.mark.parametrize("thread_count", [0, 1, 3])
def test_results_keep_the_order_of_the_items(thread_count):
    assert list(map_ahead(abs, range(0, -20, -1), thread_count, 4)) == list(range(20))


def test_the_next_item_is_computed_before_it_is_requested():
    events = [threading.Event() for _ in range(3)]
    results = map_ahead(threading.Event.set, events, 1, 1)
    next(results)
    assert events[1].wait(timeout=30) and not events[2].is_set()
    results.close()


def test_an_exception_reaches_the_consumer_and_stops_the_threads():
    thread_count = threading.active_count()
    with pytest.raises(ZeroDivisionError):
        list(map_ahead(lambda x: 1 / x, range(-5, 100), 2, 4))
    assert threading.active_count() == thread_count
