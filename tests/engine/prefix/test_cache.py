"""What is reused and what is evicted, with the ledger checking every row and snapshot that a request is given."""

import tempfile
from itertools import takewhile
from operator import eq
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from tests.engine.prefix.driver import MAKER, USER, Ask
from tests.engine.prefix.ledger import (
    LEAST_PAGES,
    MAX_LENGTH,
    PAGE_BYTES,
    PAGES_A_SLOT,
    PLENTY,
    SNAPSHOT_PAGES,
    Ledger,
    Rig,
    text,
)
from v41.checkpoint.synth import RELEASE, TINY
from v41.engine.prefix.cache import PrefixCache
from v41.engine.prefix.index import Index
from v41.engine.prefix.reuse import Prompt
from v41.engine.prefix.tree import pack, root_name
from v41.memory.kv.pages import PAGE_TOKENS, PoolPlan, pages_for

SEEDED = settings(derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck))
REPLAY = (TINY.window - 1) * TINY.layers + 1


@pytest.mark.parametrize("length", [2, 255, 256, 257, 258, 1000, 1001])
def test_a_repeat_and_a_follow_up_compute_only_what_is_new_and_one_more(length):
    rig, prompt = Rig(), text(0, length)
    first = rig.serve(prompt, 300)
    assert (first.cached, first.reason) == (0, "no cached conversation begins like it")
    assert rig.serve(prompt, 7).cached == length - 1
    assert rig.serve([*prompt[:-1], 0, 5, 6]).cached == length - 1  # the last token is rendered differently
    assert rig.serve([*first.tokens, 1, 2, 3]).cached == len(first.tokens) - 1


@pytest.mark.parametrize("shared", [1190, 1191, 2500])
def test_an_edit_replays_a_bounded_stretch(shared):
    rig, prompt = Rig(), text(0, 2600)
    rig.ledger.chunk = MAX_LENGTH
    rig.serve(prompt)
    edited = rig.serve([*prompt[:shared], 0, 0, 0])
    assert shared - REPLAY <= edited.cached < shared
    assert f"up to token {shared:,}" in edited.reason and "replayed" in edited.reason


@pytest.mark.parametrize("shared", [300, 2001])
def test_conversations_that_fork_leave_a_snapshot_there_for_the_next(shared):
    rig, common = Rig(), text(0, shared)
    cached = [rig.serve([*common, seed, *text(seed, 40)]).cached for seed in range(1001, 1005)]
    assert cached[0] == 0 and cached[1] < shared - 256
    assert cached[2:] == [shared - shared % 2] * 2


def test_a_system_prompt_is_computed_once_and_outlasts_its_first_conversations_snapshots():
    rig, system = Rig(pages=LEAST_PAGES + 4 * SNAPSHOT_PAGES), [*text(0, 301), USER]
    tokens = rig.serve([*system, 5, *text(1, 40)], 9).tokens
    for turn in range(20):
        tokens = rig.serve([*tokens, turn], 9).tokens
    assert rig.serve([*system, 5, *text(2, 40)]).cached == 301


def test_a_prompt_that_only_opens_like_another_takes_none_of_its_rows():
    rig, prompt = Rig(), text(0, 600)
    rig.serve(prompt)
    rig.cache.begin(Prompt.of([*prompt[:200], 0, 0], None))
    assert rig.cache.before_step(0, 201).resume.rows == 0


def test_a_conversation_returns_to_the_slot_that_still_has_its_rows():
    rig, system = Rig(slots=3), [*text(0, 600), USER]
    main = rig.serve_all([Ask([*system, *text(1, 1500)], 9)])[0].tokens
    for seed in range(2, 6):
        rig.serve_all([Ask([*system, *text(seed, 20)], 9)])
    before = rig.ledger.resident_tokens
    rig.serve_all([Ask([*main, 1])])
    assert rig.ledger.resident_tokens - before == len(main) // PAGE_TOKENS * PAGE_TOKENS


def test_a_cancelled_prefill_resumes_where_it_stopped():
    rig, prompt = Rig(), text(0, 2600)
    rig.serve(prompt, steps=3)
    assert rig.serve(prompt).cached == 3 * Ledger.chunk


def test_a_partial_snapshot_does_not_serve_a_prompt_that_ends_soon_after_it():
    rig, prompt = Rig(), text(0, 2600)
    rig.serve(prompt, steps=3)
    assert rig.serve(prompt[: 3 * Ledger.chunk + 10]).cached < 3 * Ledger.chunk


def test_salts_isolate():
    rig, prompt = Rig(), text(0, 600)
    salts = [None, "", "a", "b", "\ud800"]
    assert [rig.serve(prompt, salt=salt).cached for salt in salts * 2] == [0] * 5 + [599] * 5


def test_a_scored_prompt_runs_cold_and_is_cached_for_others():
    rig, prompt = Rig(), text(0, 600)
    assert [rig.serve(prompt, reuse=reuse).cached for reuse in (False, False, True)] == [0, 0, 599]


def test_nan_drops_what_prefills_have_left_and_no_earlier_snapshot():
    rig, sound = Rig(), text(0, 600)
    rig.serve(sound)
    before, longer = rig.cache.usage().ram_bytes, sound + text(1, 2000)
    rig.serve(longer, steps=2)
    rig.serve(longer, sound=False)
    assert rig.cache.usage().ram_bytes == before
    assert [rig.serve(prompt).cached for prompt in (sound, longer)] == [599, 600]


def test_conversations_share_the_pages_of_a_common_prefix():
    rig, system = Rig(), text(0, 8 * PAGE_TOKENS)
    rig.serve([*system, 1, 2])
    before = rig.cache.usage().ram_bytes
    rig.serve([*system, 3, 4])
    assert rig.cache.usage().ram_bytes - before == (1 + 3 * SNAPSHOT_PAGES) * PAGE_BYTES  # the fork, prompt and reply
    assert [each.tokens for each in rig.cache.usage().conversations] == [len(system) + 2] * 2


def test_a_busy_conversations_old_snapshots_go_before_an_idle_ones_last():
    rig = Rig(pages=LEAST_PAGES + 4 * SNAPSHOT_PAGES)
    idle, busy = rig.serve(text(0, 500), 9).tokens, text(1, 500)
    for turn in range(20):
        served = rig.serve([*busy, turn], 9)
        assert served.cached == (len(busy) - 1 if turn else 0)
        busy = served.tokens
    assert rig.serve([*idle, 1]).cached == len(idle) - 1


@pytest.mark.parametrize("spare_pages", range(SNAPSHOT_PAGES + 2))
def test_saving_the_outgoing_chat_spares_the_incoming_ones_snapshot(spare_pages):
    def cached_on_return(queued):
        rig = Rig(pages=LEAST_PAGES + spare_pages)
        incoming = [*rig.serve(text(0, 700), 9).tokens, 1]
        rig.serve(text(1, 2400), 9, following=incoming if queued else None)
        return rig.serve(incoming).cached

    assert cached_on_return(queued=True) == 708
    assert cached_on_return(queued=False) < 708  # so the store was full


def test_a_pool_that_could_run_out_within_a_request_is_refused():
    with pytest.raises(ValueError, match="too few pages"):
        Rig(pages=LEAST_PAGES - 1)


def test_the_release_replays_at_most_5081_tokens_among_millions_cached():
    length = 524_288
    plan = PoolPlan(1, 5 * pages_for(length), pages_for(length), 13, "")
    cache = PrefixCache(RELEASE, plan, np.zeros((plan.pages, 1), np.uint8), None)

    def cached(prompt):
        lookup = cache.begin(Prompt.of(prompt, None))
        cache.before_step(0, len(prompt))
        cache.after_step(0)
        cache.end(0, [*prompt, 0])
        cache.after_step(0)
        return lookup.cached_tokens

    prompts = [text(seed, length) for seed in range(4)]
    assert [cached(prompt) for prompt in [*prompts, prompts[0]]] == [0, 0, 0, 0, length - 1]
    assert cached([*prompts[1][:300_001], 0]) == 300_001 - 5080


RUNS = st.lists(st.tuples(st.integers(0, 2), st.sampled_from([1, 2, 100, 255, 256])), min_size=1, max_size=5)
TOKENS = RUNS.map(lambda runs: [token for token, count in runs for _ in range(count)])


@SEEDED
@given(st.lists(TOKENS, max_size=8), TOKENS)
def test_the_longest_common_prefix_is_found(stored, asked):
    index, root = Index(range(100)), root_name(None)
    for tokens in stored:
        pages = index.take(pages_for(len(tokens)))
        index.add_rows(root, pack(tokens), pages)
        index.release(pages)
    match = index.tree.match(root, pack(asked))
    shared = [sum(1 for _ in takewhile(bool, map(eq, tokens, asked))) for tokens in stored]
    assert match.length == max(shared, default=0)
    assert b"".join(block.tokens for block in match.blocks).startswith(pack(asked[: match.length]))
    assert index.capacity - index.free_pages == len(list(index.tree))


class Traffic(RuleBasedStateMachine):
    """Any order of requests, alone and together, and of restarts, on any size of RAM and disk."""

    @initialize(
        spare=st.sampled_from([0, 1, 4, 9, 30, 2000]),
        limit=st.sampled_from([0, 3000, 30_000, PLENTY]),
        slots=st.sampled_from([1, 3, 3]),
    )
    def start(self, spare, limit, slots):
        self.folder = tempfile.TemporaryDirectory()
        self.rig = Rig(
            Path(self.folder.name) if limit else None,
            spare + (LEAST_PAGES if slots == 1 else slots * PAGES_A_SLOT + 1),
            limit,
            slots=slots,
            pauses=0.4,
        )
        self.lossless = spare == 2000 or limit == PLENTY
        self.histories, self.snapshots = [[1]], []

    @rule(data=st.data(), count=st.sampled_from([1, 1, 2, 5]))
    def requests(self, data, count):
        asks = [self._ask(data, seed=1000 * len(self.histories) + number) for number in range(count)]
        for ask, served in zip(asks, self.rig.serve_all(asks), strict=True):
            self.histories.append(served.tokens)
            own = (taken for owner, taken in self.snapshots if owner == ask.salt)
            known = [len(taken) for taken in own if ask.prompt[:-1][: len(taken)] == taken]
            if self.lossless and ask.reuse:
                assert served.cached >= max(known, default=0)
        for ask, tokens in zip(asks, self.histories[-count:], strict=True):
            if ask.steps is None and ask.sound:
                self.snapshots += [(ask.salt, ask.prompt[:-1]), (ask.salt, tokens[:-1])]

    def _ask(self, data, seed):
        def one_of(*values):
            return data.draw(st.sampled_from(values))

        history = one_of(*self.histories)
        kept = data.draw(st.just(len(history)) | st.integers(1, len(history)))
        added = text(one_of(seed, len(self.histories)), one_of(0, 1, 2, 255, 256, 700, 1801))
        return Ask(
            [*history[:kept], *added, *one_of([], [], [USER, 1, 2])][: MAX_LENGTH - 50],
            reply_tokens=one_of(1, 2, 9, 40),
            salt=one_of(None, None, None, "salt"),
            steps=one_of(None, None, None, 1, 2, 5, 11),
            reuse=one_of(*[True] * 5, False),
            sound=one_of(*[True] * 5, False),
            priority=one_of(0, 0, -1),
            arrival=one_of(0, 0, 1, 4),
        )

    @precondition(lambda self: self.rig.disk)
    @rule()
    def restart(self):
        self.rig.restart()
        self.lossless = self.rig.disk.limit_bytes == PLENTY
        stored = sum(path.stat().st_size for path in self.rig.disk.folder.glob("*.kv"))
        assert self.rig.cache.usage().disk_bytes <= stored <= self.rig.disk.limit_bytes

    @precondition(lambda self: self.rig.disk)
    @rule(every=st.sampled_from([1, 2, 5]))
    def delete_files(self, every):
        self.rig.cache._disk.settle(wait=True)
        self.rig.cache._disk._writer.submit(int).result()  # deletions are not waited for
        for path in sorted(self.rig.disk.folder.glob("*.kv"))[::every]:
            path.unlink()
        self.rig.cache.refresh()
        self.lossless, self.snapshots = False, []

    @precondition(lambda self: self.rig.disk)
    @rule(added=st.sampled_from([5, 700]))
    def another_identity_serves(self, added):
        self.rig.cache.close()
        other = Rig(self.rig.disk.folder, limit=self.rig.disk.limit_bytes, maker=MAKER.model_copy(update={"tp": 2}))
        other.serve(text(len(self.histories), added))
        other.cache.close()
        self.restart()

    @invariant()
    def every_entry_is_somewhere(self):
        assert all(entry.pages or entry.on_disk for entry in self.rig.cache._index.tree)

    def teardown(self):
        if hasattr(self, "rig"):
            self.rig.cache.close()
            index, usage = self.rig.cache._index, self.rig.cache.usage()
            assert usage.ram_bytes == PAGE_BYTES * len({page for entry in index.tree for page in entry.pages})
            assert usage.disk_bytes == sum(path.stat().st_size for path in Path(self.folder.name).glob("*.kv"))
            self.folder.cleanup()


TestTraffic = Traffic.TestCase
TestTraffic.settings = settings(SEEDED, max_examples=40, stateful_step_count=16)
