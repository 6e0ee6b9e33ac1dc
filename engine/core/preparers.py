"""The threads that prepare requests, which callers share by turns."""

import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

THREADS = 2
Work = Callable[[], None]


class Preparers:
    """A caller has one thread at most, and then goes to the back of the line."""

    def __init__(self, name: str) -> None:
        self._pool = ThreadPoolExecutor(THREADS, name)
        self._lines: dict[str, deque[Work]] = {}
        """Of each caller who has a thread, or is waiting for one."""
        self._lock = threading.Lock()

    def submit(self, caller: str, work: Work) -> None:
        with self._lock:
            if caller not in self._lines:
                self._pool.submit(self._take_turn, caller)
            self._lines.setdefault(caller, deque()).append(work)

    def _take_turn(self, caller: str) -> None:
        with self._lock:
            work = self._lines[caller].popleft()
        work()
        with self._lock:
            if self._lines[caller]:
                self._pool.submit(self._take_turn, caller)
            else:
                del self._lines[caller]
