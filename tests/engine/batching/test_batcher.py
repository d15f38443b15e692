"""Who runs when. The ledger behind the batcher checks that every step is one that an engine can follow."""

import pytest

from tests.engine.prefix.driver import STEP_SECONDS, USER, Ask, serve_all
from tests.engine.prefix.ledger import Rig, text
from v41.engine.batching.batcher import LEAST_SHARE, MOST_OVERTAKEN, STARVED_SECONDS

LONG, SHORT = 2800, 20


class Log:
    """The numbers of the steps in which each request was admitted, was read and had a round."""

    def __init__(self):
        self.admitted, self.reads, self.rounds, self.chunks = {}, {}, {}, {}
        self.ahead = []  # the steps that let a round run ahead
        self._steps = 0

    def __call__(self, step, jobs):
        self.admitted |= dict.fromkeys(step.admitted.values(), self._steps)
        if step.chunk is not None:
            self.reads.setdefault(jobs[step.chunk.slot].id, []).append(self._steps)
            self.chunks.setdefault(jobs[step.chunk.slot].id, set()).add((step.chunk.start, step.chunk.stop))
        for slot in step.round:
            self.rounds.setdefault(jobs[slot].id, []).append(self._steps)
        self.ahead += [self._steps] * step.ahead
        self._steps += 1


def run(*asks, slots=4, pauses=0.9, overtaking=None):
    rig, log = Rig(slots=slots, pauses=pauses), Log()
    rig.ledger.overtaking = overtaking or rig.ledger.overtaking
    log.served, log.ledger = rig.serve_all(asks, on_step=log), rig.ledger
    return log


def test_a_short_prompt_overtakes_a_long_one_at_its_next_step_and_changes_none_of_its_chunks():
    long = Ask(text(0, LONG))
    log = run(long, Ask(text(1, SHORT), arrival=3))
    assert log.reads[1] == list(range(3, log.rounds[1][0]))
    assert log.reads[0][-1] > log.rounds[1][0]
    assert log.chunks[0] == run(long).chunks[0]


@pytest.mark.parametrize("common", [text(0, 300), [*text(0, 300), USER]], ids=["any text", "a system prompt"])
def test_it_does_so_even_if_they_begin_alike_and_its_replies_still_share_it(common):
    short = Ask([*common, 1000, *text(1, SHORT)], 30, arrival=1)
    log = run(Ask([*common, *text(2, LONG - 300)]), short, short, overtaking=400, pauses=0.97)
    assert log.reads[1][0] == 1
    assert log.served[2].cached == len(common) + SHORT


def test_a_reply_gets_a_round_after_every_slice_of_a_prompt():
    log = run(Ask(text(0, SHORT), 2000), Ask(text(1, LONG), arrival=30))
    assert all(step + 1 in log.rounds[0] for step in log.reads[1])


def test_replies_share_their_rounds():
    log = run(*(Ask(text(seed, 1), 100) for seed in range(4)))
    assert {steps[0] for steps in log.rounds.values()} == {0}


def test_rounds_run_ahead_until_a_request_arrives_and_again_once_it_has_been_read():
    log = run(Ask(text(0, 1), 300), Ask(text(1, SHORT), 300, arrival=9))
    assert log.admitted[1] == 10  # step 9 takes the round that is running already
    assert log.ahead[:10] == [*range(9), log.rounds[1][0]]


def test_no_round_runs_ahead_of_a_grammar_or_beyond_a_replys_length():
    assert run(Ask(text(0, 1), 30, options={"has_grammar": True})).ahead == []
    log = run(Ask(text(0, 1), 30, options={"most_tokens": 31}))
    assert log.ahead and log.rounds[0][-1] not in log.ahead


def test_with_one_slot_requests_run_one_after_another_by_priority():
    log = run(*(Ask(text(seed, 400), 9, priority=priority) for seed, priority in enumerate([0, 5, 0, -1])), slots=1)
    assert sorted(log.admitted, key=log.admitted.get) == [3, 0, 2, 1]
    assert log.rounds[3][-1] < log.admitted[0] and log.rounds[0][-1] < log.admitted[2]


def test_of_two_long_prompts_the_urgent_one_is_read_first_and_else_the_shorter():
    for priority, first in ((0, 1), (-1, 0)):
        log = run(Ask(text(0, LONG), priority=priority), Ask(text(1, LONG - 400)))
        assert min(log.rounds, key=log.rounds.get) == first


def test_long_prompts_leave_the_last_slot_to_a_short_one():
    log = run(*(Ask(text(seed, LONG)) for seed in range(5)), Ask(text(9, SHORT), arrival=5))
    assert log.admitted[5] == 5 < log.admitted[3]


def test_no_request_waits_for_a_slot_for_ever():
    urgent = [Ask(text(seed, SHORT), 3, priority=-1) for seed in range(1, 20)]
    log = run(Ask(text(0, SHORT)), *urgent, slots=1)
    assert sorted(log.admitted, key=log.admitted.get).index(0) == MOST_OVERTAKEN


def test_a_stream_of_short_prompts_leaves_a_long_one_its_share():
    log = run(Ask(text(0, LONG)), *(Ask(text(seed, SHORT), arrival=1) for seed in range(1, 60)))
    others = sorted(step for name, steps in log.reads.items() if name for step in steps if step < log.reads[0][-1])
    own = [step for step in log.reads[0] if step < others[-1]]
    assert len(others) > 100
    assert len(own) >= LEAST_SHARE * (len(own) + len(others)) - 2 * STARVED_SECONDS / STEP_SECONDS


def test_a_cancel_takes_effect_within_a_chunk_and_leaves_no_snapshot_of_it():
    rig = Rig(slots=2, pauses=1)
    rig.serve_all([Ask(text(0, LONG), steps=3)])
    assert rig.cache.usage().ram_bytes == 0


@pytest.mark.parametrize("length", [2, 100, LONG])
def test_the_replies_to_one_prompt_compute_it_once(length):
    log = run(*[Ask(text(0, length), 30)] * 4)
    assert [each.cached for each in log.served] == [0, *[length - 1] * 3]
    assert log.rounds[3][0] < log.rounds[0][-1]


def test_requests_that_arrive_together_compute_their_system_prompt_once():
    system = [*text(0, 400), USER]
    log = run(*(Ask([*system, *text(seed, 50)]) for seed in range(1, 5)))
    assert log.ledger.computed_tokens == 400 + 4 * 50


def test_any_other_common_prefix_is_computed_once_and_its_windows_once_more():
    common = text(0, 2000)
    log = run(*(Ask([*common, 1000 + seed, *text(seed, 50)]) for seed in range(1, 5)))
    assert [each.cached for each in log.served][2:] == [2000, 2000]
    assert 1000 < log.served[1].cached < 2000


def test_a_request_whose_twin_is_cancelled_goes_on_by_itself():
    log = run(Ask(text(0, LONG), steps=2), Ask(text(0, LONG), 3))
    assert len(log.served[1].tokens) == LONG + 3


def test_without_a_cache_every_slot_is_used():
    class Echo:
        chunk, overtaking, context, engine = 10, 10, 100, None
        add = remove = prefill = staticmethod(lambda *_: False)
        decode = staticmethod(lambda drafts, ahead: dict.fromkeys(drafts, ([7], [])))

    log = Log()
    served = serve_all(None, Echo, [Ask(text(seed, 25), 20) for seed in range(3)], slots=2, on_step=log)
    assert [len(each.tokens) for each in served] == [45] * 3
    assert log.rounds[1][0] < log.rounds[0][-1] < log.admitted[2]
