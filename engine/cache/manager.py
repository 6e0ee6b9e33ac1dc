"""Which pages each sequence holds: it matches prefixes, reserves, forks and releases."""

from torchberry.engine.cache.pages import PagePool
from torchberry.engine.cache.sequence import Sequence
from torchberry.engine.cache.spec import PAGE_SIZE, pages_for

Copies = list[tuple[int, int]]
"""Pages, from and to."""


class CacheManager:
    def __init__(self, page_count: int, max_idle_pages: int) -> None:
        self.page_count = page_count
        self._pool = PagePool(page_count, max_idle_pages)

    @property
    def available(self) -> int:
        """Pages that no sequence holds. Those of the prefix cache give way when needed."""
        return self._pool.available

    def match_prefix(self, sequence: Sequence) -> None:
        """Gives it the cached pages that follow on from what it has computed."""
        while page_hash := sequence.next_page_hash():
            if (page := self._pool.take_published(page_hash)) is None:
                return
            sequence.pages.append(page)
            sequence.computed += PAGE_SIZE
            sequence.cached += PAGE_SIZE

    def reserve(self, sequence: Sequence, count: int, copies: Copies) -> bool:
        """Pages for `count` more tokens. False, and nothing changes, if there are too few."""
        pool = self._pool
        needed = pages_for(sequence.computed + count) - len(sequence.pages)
        # A fork shares its parent's last page until one of them writes to it.
        must_copy = sequence.computed % PAGE_SIZE > 0 and pool.is_shared(sequence.pages[-1])
        if pool.available < needed + must_copy:
            return False
        if must_copy:
            shared, sequence.pages[-1] = sequence.pages[-1], pool.take()
            copies.append((shared, sequence.pages[-1]))
            pool.release([shared])
        sequence.pages.extend(pool.take() for _ in range(needed))
        return True

    def commit(self, sequence: Sequence, end: int) -> None:
        """Its tokens up to `end` are computed, so their full pages join the prefix cache."""
        for index in range(sequence.computed // PAGE_SIZE, end // PAGE_SIZE):
            self._pool.publish(sequence.pages[index], sequence.page_hash(index))
        sequence.computed = end

    def fork(self, parent: Sequence) -> Sequence:
        child = parent.twin()
        self._pool.share(child.pages)
        return child

    def release(self, sequence: Sequence) -> None:
        self._pool.release(sequence.pages)
        sequence.pages, sequence.computed, sequence.cached = [], 0, 0
