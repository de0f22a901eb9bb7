"""The scheduler against a cache of plain lists: whatever it does, each sequence must read back its own tokens."""

import random
from itertools import pairwise

import pytest

from hloserve.model.paging import PAGE, Limits
from server.engine.scheduling.pages import PagePool
from server.engine.scheduling.scheduler import Scheduler, Sequence
from server.engine.scheduling.states import least_slots


def run_step(scheduler, cache, chunks, window):
    """A slot holds the text up to it, and which of LongRoPE's factors it was turned by."""

    def places(sequence, position, reader):
        yield "whole", sequence.pages[position // PAGE], position % PAGE
        if window and position > reader - window:
            assert position // PAGE >= sequence.window.dropped
            yield "window", sequence.window.pages[position // PAGE - sequence.window.dropped], position % PAGE

    for sequence, start, tokens, _ in chunks:
        history = sequence.tokens[:start] + tokens
        for position in range(start, len(history)):
            cache |= dict.fromkeys(places(sequence, position, start), (history[: position + 1], sequence.is_long))
    for sequence, start, _, _ in chunks:
        for position in range(start + 1):
            for place in places(sequence, position, start):
                assert cache[place] == (sequence.tokens[: position + 1], sequence.is_long)


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize(("window", "window_pages", "long_after"), [(None, 0, None), (5, 7, 50), (20, 9, None)])
def test_random_traffic_keeps_every_cache_intact_and_leaks_no_page(seed, window, window_pages, long_after):
    rng, cache, limits = random.Random(seed), {}, {}
    scheduler = Scheduler.within(Limits(9, 4, 144, 9, 24, 7, window, window_pages, long_after))
    arrivals = [Sequence([rng.randrange(2)] * rng.randrange(1, 60) + [rng.randrange(9)]) for _ in range(30)]
    everyone = list(arrivals)
    for _ in range(5000):
        if arrivals and rng.random() < 0.4:
            scheduler.add(sequence := arrivals.pop())
            limits[sequence] = len(sequence.tokens) + rng.randrange(1, 80)
        chunks = scheduler.schedule()
        assert bool(chunks) == bool(limits)
        assert sum(len(chunk.tokens) for chunk in chunks) <= 24
        assert sum(chunk.logits for chunk in chunks) <= 7
        assert len(scheduler.running) <= 4
        for chunk in chunks:
            assert chunk.sequence.is_long == (max(chunk.end, len(chunk.sequence.tokens)) > (long_after or 999))
            assert not window or chunk.sequence.window.dropped == max(0, chunk.start + 1 - window) // PAGE
        run_step(scheduler, cache, chunks, window)
        for sequence, _, tokens, logits in chunks:
            accepted = rng.randrange(logits) if logits else 0
            if logits:
                sequence.tokens += [*tokens[1 : 1 + accepted], rng.randrange(2)]
                sequence.draft = [rng.randrange(2) for _ in range(rng.randrange(3))]
            scheduler.advance(sequence, len(tokens) - max(0, logits - 1 - accepted))
            if len(sequence.tokens) >= limits[sequence] or rng.random() < 0.01:
                scheduler.remove(sequence)
                del limits[sequence]
    assert not limits
    assert scheduler.pool.free == 9
    assert not window or scheduler.windows.pool.free == window_pages
    assert any(sequence.preemptions for sequence in everyone)
    assert any(sequence.reused for sequence in everyone)


@pytest.mark.parametrize("seed", range(6))
def test_a_recurrent_state_survives_preemption_the_prefix_cache_and_rejected_drafts(seed):
    rng, states, ends, slots = random.Random(seed), {}, {}, least_slots(4, 7)
    scheduler = Scheduler.within(Limits(9, 4, 144, 9, 24, 7, state_slots=slots))
    arrivals = [Sequence([rng.randrange(2)] * rng.randrange(1, 60) + [rng.randrange(9)]) for _ in range(40)]
    everyone = list(arrivals)
    while arrivals or ends:
        if arrivals and rng.random() < 0.4:
            scheduler.add(sequence := arrivals.pop())
            ends[sequence] = len(sequence.tokens) + rng.randrange(1, 80)
        chunks = scheduler.schedule()
        for sequence, start, tokens, _ in chunks:  # A state is the whole text that it has seen.
            route = sequence.states.slots_from(start, start + len(tokens))
            assert not start or states[route[0]] == sequence.tokens[:start]
            for at, (token, (source, target)) in enumerate(zip(tokens, pairwise(route), strict=True), start):
                states[target] = [*(states[source] if at else ()), token]
        for sequence, _, tokens, logits in chunks:
            accepted = rng.randrange(logits) if logits else 0
            if logits:
                sequence.tokens += [*tokens[1 : 1 + accepted], rng.randrange(2)]
                sequence.draft = [rng.randrange(2) for _ in range(rng.randrange(3))]
            scheduler.advance(sequence, len(tokens) - max(0, logits - 1 - accepted))
            if len(sequence.tokens) >= ends[sequence] or rng.random() < 0.01:
                scheduler.remove(sequence)
                del ends[sequence]
    assert scheduler.states.pool.free == slots
    assert any(sequence.preemptions for sequence in everyone)
    assert any(sequence.reused for sequence in everyone)


def test_a_long_text_holds_few_window_pages_and_its_continuation_finds_them():
    scheduler = Scheduler.within(Limits(9, 1, 1600, 100, 32, 4, window=20, window_pages=5))
    scheduler.add(first := Sequence(list(range(1000))))
    while first.uncomputed:
        scheduler.advance(first, len(scheduler.schedule()[0].tokens))
    assert (len(first.pages), len(first.window.pages)) == (63, 2)
    scheduler.remove(first)
    for tokens, reused in ((1010, 992), (500, 0)):  # The window in the middle of the text is long gone.
        scheduler.add(later := Sequence(list(range(tokens))))
        assert scheduler.schedule()[0].start == reused
        scheduler.remove(later)


def test_decodes_go_before_the_chunks_of_a_long_prompt():
    scheduler = Scheduler(pages=50, max_batch=4, step_tokens=20, step_logits=4)
    long, short = Sequence(list(range(100))), Sequence([1])
    scheduler.add(short)
    scheduler.add(long)
    for expected_start in (0, 19, 38):
        decode, prefill = scheduler.schedule()
        assert (decode.sequence, prefill.start, len(prefill.tokens), prefill.logits) == (short, expected_start, 19, 0)
        short.tokens.append(1)
        scheduler.advance(short, 1)
        scheduler.advance(long, 19)


def test_a_step_is_long_only_while_no_decode_waits_for_it():
    scheduler = Scheduler(pages=50, max_batch=4, step_tokens=60, step_logits=4, mixed_step_tokens=20)
    long = Sequence(list(range(300)))
    scheduler.add(long)
    assert [len(chunk.tokens) for chunk in scheduler.schedule()] == [60]
    scheduler.advance(long, 60)
    scheduler.add(short := Sequence([1, 2]))
    assert [len(chunk.tokens) for chunk in scheduler.schedule()] == [2, 58]
    scheduler.advance(short, 2)
    scheduler.advance(long, 58)
    short.tokens.append(3)
    assert [len(chunk.tokens) for chunk in scheduler.schedule()] == [1, 19]


@pytest.mark.parametrize(("length", "computed"), [(10, 40), (16, 64), (17, 20), (100, 112), (300, 336)])
def test_prompts_that_arrive_together_compute_their_common_pages_once(length, computed):
    scheduler = Scheduler(pages=100, max_batch=4, step_tokens=280, step_logits=4)
    for _ in range(4):
        scheduler.add(Sequence(list(range(length))))
    total = 0
    while chunks := scheduler.schedule():
        for sequence, _, tokens, _ in chunks:
            total += len(tokens)
            scheduler.advance(sequence, len(tokens))
    assert (total, list(scheduler.waiting)) == (computed, [])


def test_the_end_of_the_oldest_prefix_is_evicted_first():
    pool = PagePool(3)
    pages = [pool.take() for _ in range(3)]
    for page, key in zip(pages, (b"a", b"ab", b"c"), strict=True):
        pool.remember(page, key)
    pool.release(pages[:2])
    pool.release(pages[2:])
    pool.take()
    assert [pool.find(key) for key in (b"a", b"ab", b"c")] == [pages[0], None, pages[2]]


def test_a_short_prompt_overtakes_a_long_one_and_a_copy_of_it_waits():
    scheduler = Scheduler(pages=50, max_batch=4, step_tokens=20, step_logits=4)
    long, copy, short = Sequence(list(range(200))), Sequence(list(range(200))), Sequence([7] * 40)
    scheduler.add(long)
    scheduler.advance(long, len(scheduler.schedule()[0].tokens))
    scheduler.add(copy)
    scheduler.add(short)
    assert [(chunk.sequence, len(chunk.tokens)) for chunk in scheduler.schedule()] == [(short, 15), (long, 5)]
    assert list(scheduler.waiting) == [copy]


@pytest.mark.parametrize("long_after", [None, 20])
def test_neither_pool_shares_a_page_across_scopes(long_after):
    scheduler = Scheduler.within(Limits(9, 4, 144, 12, 64, 7, 40, 20, long_after))
    sequences = [Sequence(list(range(40)), cache_scope=scope) for scope in (b"ann", b"bob", b"", b"ann")]
    for sequence in sequences:
        scheduler.add(sequence)
        (chunk,) = scheduler.schedule()
        scheduler.advance(sequence, len(chunk.tokens))
        sequence.tokens.append(0)
        scheduler.running.remove(sequence)  # It keeps its pages.
    assert [each.reused for each in sequences] == [0, 0, 0, 32]
    for pages in ([each.pages for each in sequences], [each.window.pages for each in sequences]):
        assert len({*pages[0], *pages[1], *pages[2]}) == 9
        assert pages[3][:2] == pages[0][:2]
