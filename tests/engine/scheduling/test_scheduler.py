import random

import pytest

from torchberry.engine.cache.manager import CacheManager
from torchberry.engine.cache.pages import PagePool
from torchberry.engine.cache.sequence import Sequence
from torchberry.engine.cache.spec import PAGE_SIZE
from torchberry.engine.scheduling.scheduler import Scheduler


class Cache:
    """Stands in for a runner. Each slot holds all the tokens that its keys would depend on."""

    def __init__(self, scheduler):
        self.scheduler, self.slots, self.computed = scheduler, {}, 0

    def step(self, budget):
        batch, copies = self.scheduler.schedule(budget)
        for source, target in copies:
            self.slots |= {(target, i): self.slots.get((source, i)) for i in range(PAGE_SIZE)}
        for sequence, segment in batch.items():
            for index in range(segment.past, segment.end):
                self.slots[self.slot(segment, index)] = sequence.tokens[: index + 1]
                self.computed += 1
        for sequence, segment in batch.items():
            for index in range(segment.end):
                assert self.slots[self.slot(segment, index)] == sequence.tokens[: index + 1]
        self.scheduler.advance(batch)
        return [sequence for sequence, segment in batch.items() if segment.wants_logits]

    def slot(self, segment, index):
        page = segment.pages[index // PAGE_SIZE]
        assert 0 <= page < self.scheduler.cache.page_count
        return page, index % PAGE_SIZE


@pytest.mark.parametrize("seed", range(40))
def test_every_sequence_finishes_reads_only_its_own_past_and_frees_its_pages(seed):
    rng = random.Random(seed)
    manager = CacheManager(rng.choice([8, 9, 14, 60]), max_idle_pages=rng.choice([0, 3, 100]))
    scheduler = Scheduler(manager)
    cache = Cache(scheduler)
    stems = [rng.choices(range(5), k=90) for _ in range(2)]
    to_come, lengths = 25, {}
    for _ in range(20000):
        if to_come and rng.random() < 0.3:
            to_come -= 1
            sequence = Sequence(rng.choice(stems)[: rng.randint(1, 90)])
            lengths[sequence] = rng.randint(len(sequence.tokens) + 1, 8 * PAGE_SIZE)
            scheduler.add(sequence)
        leaving = rng.sample(list(lengths), 1) if lengths and rng.random() < 0.02 else []
        for sequence in cache.step(rng.choice([16, 32, 50, 200])):
            if len(sequence.tokens) + 1 < lengths[sequence] and rng.random() < 0.01:
                lengths[scheduler.fork(sequence, 2)] = lengths[sequence]
            sequence.tokens.append(rng.randrange(2))
            if len(sequence.tokens) == lengths[sequence] and sequence not in leaving:
                leaving.append(sequence)
        for sequence in leaving:
            scheduler.remove(sequence)
            del lengths[sequence]
    assert not lengths
    assert manager.available == manager.page_count


def test_prompts_that_arrive_together_compute_their_common_prefix_once():
    scheduler = Scheduler(CacheManager(200, 200))
    cache = Cache(scheduler)
    for last in range(8):
        scheduler.add(Sequence([*range(160), last]))
    while scheduler.running or scheduler.waiting:
        for sequence in cache.step(64):
            scheduler.remove(sequence)
    assert cache.computed == 160 + 8


def test_a_short_prompt_does_not_wait_for_a_long_one():
    scheduler = Scheduler(CacheManager(200, 200))
    cache, short = Cache(scheduler), Sequence([7] * 20)
    scheduler.add(Sequence([1] * 2000))
    scheduler.add(short)
    assert cache.step(64) + cache.step(64) == [short]


def test_idle_pages_are_reused_before_memory_grows_past_their_limit():
    pool, touched = PagePool(1000, max_idle=4), set()
    for key in range(100):
        page = pool.take()
        touched.add(page)
        pool.publish(page, bytes([key]))
        pool.release([page])
    assert len(touched) == 5
    assert pool.take_published(bytes([99])) is not None
    assert pool.take_published(bytes([0])) is None
