import random

import pytest

from v41.engine.speculation.lookup import MATCH_LENGTHS, NgramLookup, NgramMatch


def lookup_of(*parts, capacity=4096):
    lookup = NgramLookup(capacity)
    for part in parts:
        lookup.extend(part)
    return lookup


def searched(tokens, count):
    for length in reversed(MATCH_LENGTHS):
        for end in range(len(tokens) - 1, length - 1, -1):
            if tokens[end - length : end] == tokens[-length:]:
                return NgramMatch(length, (tokens[end:] * count)[:count])
    return None


@pytest.mark.parametrize("tokens", [[], [0], [0, 0, 0, 0], list(range(50)), [1, 2, 3, 9, 1, 2, 3]])
def test_fewer_than_four_tokens_in_common_are_no_match(tokens):
    assert lookup_of(tokens).match(5) is None


def test_the_longest_match_beats_the_latest():
    shared = list(range(100, 116))
    assert lookup_of(shared, [1, 2, 3], shared[-8:], [4, 5, 6], shared).match(3) == NgramMatch(16, [1, 2, 3])


def test_a_loop_is_continued_past_the_end():
    assert lookup_of([7, 8] * 4).match(5) == NgramMatch(4, [7, 8, 7, 8, 7])


def test_it_finds_what_a_search_finds_however_the_tokens_come():
    rng, tokens, lookup, lengths = random.Random(0), [], NgramLookup(1 << 20), set()
    while len(tokens) < 600:
        first = rng.randrange(len(tokens) + 1)
        new = (
            tokens[first : first + rng.randrange(45)]
            if rng.random() < 0.2
            else rng.choices(range(3), k=rng.randrange(7))
        )
        tokens += new
        lookup.extend(new)
        match = lookup.match(5)
        assert match == searched(tokens, 5)
        lengths.add(match and match.length)
    assert lengths == {None, *MATCH_LENGTHS}


def test_the_start_of_a_full_context_is_mostly_still_found():
    context, rng = 1 << 19, random.Random(1)
    tokens = rng.choices(range(129_280), k=context - 1000)
    lookup, found = lookup_of(tokens, tokens[:32], capacity=context), 0
    for position in range(32, 1000):
        match = lookup.match(5)
        assert match is None or match.continuation == tokens[position : position + 5]
        found += match is not None
        lookup.extend([tokens[position]])
    assert found > 0.98 * 968
