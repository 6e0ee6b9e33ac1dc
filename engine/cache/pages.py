"""The pool of KV pages, which is also the prefix cache."""

from collections import OrderedDict


class PagePool:
    """A full page is published under a hash of all the tokens up to its end.

    When its last user lets go it stays, idle, for the next prompt that begins the same way.
    """

    def __init__(self, size: int, max_idle: int) -> None:
        self.size = size
        # A page takes memory only once it is written, so past this many idle pages the oldest is
        # reused before an untouched one.
        self._max_idle = max_idle
        self._users: list[int] = []  # of the pages touched so far
        self._free: list[int] = []
        self._idle: OrderedDict[int, None] = OrderedDict()
        self._page_of: dict[bytes, int] = {}
        self._hash_of: dict[int, bytes] = {}

    @property
    def available(self) -> int:
        return self.size - len(self._users) + len(self._free) + len(self._idle)

    def take(self) -> int:
        if self._free:
            page = self._free.pop()
        elif len(self._users) < self.size and len(self._idle) <= self._max_idle:
            page = len(self._users)
            self._users.append(0)
        else:
            page, _ = self._idle.popitem(last=False)
            del self._page_of[self._hash_of.pop(page)]
        self._users[page] = 1
        return page

    def take_published(self, page_hash: bytes) -> int | None:
        page = self._page_of.get(page_hash)
        if page is not None:
            self._idle.pop(page, None)
            self._users[page] += 1
        return page

    def share(self, pages: list[int]) -> None:
        for page in pages:
            self._users[page] += 1

    def is_shared(self, page: int) -> bool:
        return self._users[page] > 1

    def publish(self, page: int, page_hash: bytes) -> None:
        if page_hash not in self._page_of:
            self._page_of[page_hash], self._hash_of[page] = page, page_hash

    def release(self, pages: list[int]) -> None:
        # Last page first, so that the end of a prefix is forgotten before its beginning.
        for page in reversed(pages):
            self._users[page] -= 1
            if self._users[page] == 0 and page in self._hash_of:
                self._idle[page] = None
            elif self._users[page] == 0:
                self._free.append(page)
