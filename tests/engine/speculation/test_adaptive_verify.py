"""The choice of drafts, in a simulated server."""

import math
import random
from itertools import accumulate, takewhile
from operator import mul

import pytest

from v41.engine.speculation.adaptive_verify import RoundCost, VerifyPlanner
from v41.engine.speculation.guesses import Calibration, Guess, Support
from v41.engine.speculation.lookup import NgramLookup
from v41.engine.speculation.speculator import Speculator

FIXED, ROW, MISS = 18e-3, 1e-3, 0.7e-3


def simulate(planner, misses_per_row, rounds=3000, count=None):
    """Tokens a second, and the mean number of drafts verified."""
    rng, tokens, seconds, verified = random.Random(0), 0, 0.0, 0
    for _ in range(rounds):
        ease = rng.choice((0.25, 0.6, 0.95))
        chances, rolls = [ease] * 5, [rng.random() for _ in range(5)]
        drafts = planner.count(list(accumulate(chances, mul))) if count is None else count
        gained = 1 + len(list(takewhile(lambda roll: roll < ease, rolls[:drafts])))  # noqa: B023
        misses = round((drafts + 1) * misses_per_row * rng.uniform(0.5, 1.5))
        cost = RoundCost(
            drafts + 1, misses, (FIXED + ROW * (drafts + 1) + MISS * misses) * rng.uniform(0.97, 1.03), gained
        )
        if planner is not None:
            planner.observe(cost)
        tokens, seconds, verified = tokens + gained, seconds + cost.seconds, verified + drafts
    return tokens / seconds, verified / rounds


@pytest.mark.parametrize(("misses_per_row", "gain"), [(0, 1.02), (4.5, 1.15), (20, 1.15)])
def test_it_beats_every_fixed_length(misses_per_row, gain):
    planner = VerifyPlanner()
    best_fixed = max(simulate(None, misses_per_row, count=count)[0] for count in range(6))
    assert simulate(planner, misses_per_row)[0] > gain * best_fixed


def test_a_change_in_misses_is_followed_within_a_few_rounds():
    planner = VerifyPlanner()
    _, while_warm = simulate(planner, 1, rounds=300)
    assert planner.row_seconds == pytest.approx(ROW + MISS, rel=0.2)
    simulate(planner, 15, rounds=12)
    assert planner.row_seconds == pytest.approx(ROW + 15 * MISS, rel=0.3)
    assert simulate(planner, 15, rounds=300)[1] < while_warm - 0.5


def test_all_drafts_are_verified_until_a_round_has_been_timed():
    assert VerifyPlanner().count([0.01] * 5) == 5


def test_neither_a_pause_nor_a_long_run_without_drafts_stops_the_drafting():
    planner = VerifyPlanner()
    for index in range(500):
        planner.observe(RoundCost(1, 0, FIXED, 1) if index != 490 else RoundCost(6, 0, 60.0, 1))
    assert planner.count([0.9, 0.8, 0.001]) == 2


def test_an_overconfident_drafter_is_corrected_without_a_draft_being_verified():
    calibration, rng, guess = Calibration(), random.Random(0), Guess(1, 3.0, Support.ALONE)
    chances = []
    for _ in range(600):
        calibration.watch([[guess, guess]])
        calibration.observe(1 if rng.random() < 0.4 else 2)
        chances.append(calibration.chance(guess))
    assert chances[0] > 0.9
    assert sum(chances[300:]) / 300 == pytest.approx(0.4, abs=0.07)


def speculator_after(tokens, context=4096):
    speculator = Speculator(context, 1, adaptive=False)
    speculator.begin(0, tokens)
    return speculator


def proposed(speculator, drafts, confidences):
    speculator.learn()
    return speculator.propose({0: (drafts, confidences)})[0]


FILE = list(range(100, 400))
DRAFTS = [1, 2, 3, 4, 5]


@pytest.mark.parametrize(
    ("copied", "confidence", "from_context"),
    [(3, -5, False), (4, 3, False), (4, -3, True), (40, 1, True), (40, 9, False)],
)
def test_the_likelier_source_gives_the_drafts(copied, confidence, from_context):
    drafts = proposed(speculator_after([*FILE, 7, *FILE[:copied]]), DRAFTS, [confidence] * 5)
    assert drafts == (FILE[copied : copied + 5] if from_context else DRAFTS)


def test_a_context_that_keeps_being_right_wins_against_a_confident_drafter():
    speculator, proposals = speculator_after([*FILE, 7, *FILE[:40]]), []
    for position in range(40, 140):
        proposals.append(proposed(speculator, DRAFTS, [6.0] * 5) == FILE[position : position + 5])
        speculator.observe(1, {0: [FILE[position]]}, 0)
    assert not proposals[0] and all(proposals[-20:])


@pytest.mark.parametrize(
    ("drafts", "confidences", "kept"),
    [
        ([1, 2, -1, 4, 5], [0.0] * 5, [1, 2]),
        ([-1] * 5, [math.nan] * 5, []),
        (DRAFTS, [math.inf, -math.inf, 0.0, math.nan, 0.0], [1, 2, 3]),
    ],
)
def test_a_broken_draft_is_dropped_with_those_after_it(drafts, confidences, kept):
    assert proposed(speculator_after([0]), drafts, confidences) == kept


@pytest.mark.parametrize(("length", "room"), [(5, 5), (8, 2), (10, 0), (11, 0)])
def test_no_draft_lies_past_the_context(length, room):
    assert proposed(speculator_after(FILE[:length], context=10), DRAFTS, [0.0] * 5) == DRAFTS[:room]


def test_a_slot_keeps_its_lookup_for_the_same_conversation_and_shows_nothing_of_another():
    speculator = speculator_after([*FILE, 7])
    speculator.begin(0, [*FILE, 8, *FILE[:40]])
    assert proposed(speculator, [], []) == FILE[40:45]
    speculator.begin(0, FILE[:40])
    assert proposed(speculator, [], []) == []


def test_prompts_that_were_cancelled_before_a_round_are_never_hashed(monkeypatch):
    hashed = []
    monkeypatch.setattr(NgramLookup, "restart", lambda lookup, tokens: hashed.append(tokens))
    speculator = speculator_after([1, 2])
    speculator.begin(0, FILE)
    speculator.learn()
    assert hashed == [FILE]


def test_the_rows_of_a_round_go_to_the_likeliest_drafts_of_all_slots(monkeypatch):
    monkeypatch.setattr(VerifyPlanner, "count", lambda planner, survival, step: 2 * step)
    speculator = Speculator(4096, 3, adaptive=True)
    for slot in range(3):
        speculator.begin(slot, [slot])
    speculator.learn()
    confidences = [9.0] * 5, [-9.0] * 5, [9.0, *[-9.0] * 4]
    drafts = speculator.propose({slot: (DRAFTS, own) for slot, own in enumerate(confidences)})
    assert drafts == {0: DRAFTS, 1: [], 2: DRAFTS[:1]}
