"""The drafter through the real server: it changes no output, and vLLM counts what it does."""

import re
from contextlib import ExitStack
from itertools import accumulate

import numpy as np
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.conformance_rule import load_goldens
from tests.plugin.server.harness import READY, launched
from tests.plugin.server.logprobs import generate

SETUPS = [
    ("cpu", 1),
    pytest.param(("cpu", 4), marks=pytest.mark.soak),  # tests/engine/speculation has four ranks without a server
    *(pytest.param(("cuda", tp), marks=pytest.mark.gpu) for tp in (1, 4)),
]
# Prompts and lengths. The first is longer than the hot ring. In FP32 two show every accepted length.
REPLIES = ("p333", 19), ("p7", 19), *((name, 32) for name in ("p333", "p1", "p7", "p130", "chat"))
SPARE_PROMPTS = "chat", "p1", "p130", "p333"
MAX_MODEL_LEN = 400
MOST_DRAFTS = 5
SEEDED = {"seed": 7, "top_p": 0.95, "presence_penalty": 0.1}
# All five drafts are verified, so that the lengths accepted do not depend on how long a round takes here.
SWITCHES = {"VLLM_V41_ADAPTIVE_VERIFY": "0", "VLLM_V41_PACKED_KV": "1", "VLLM_V41_KV_HOT_POSITIONS": "256"}

at_tp_1 = pytest.mark.parametrize("pair", [SETUPS[0], SETUPS[2]], indirect=True, ids=["cpu-tp1", "cuda-tp1"])


@pytest.fixture(scope="module", params=SETUPS, ids=lambda setup: "{}-tp{}".format(*setup))
def pair(request, tiny_dir, tiny_drafters, without_text):
    """A server with a drafter, and one without."""
    device, tp = request.param
    flags = "--model", tiny_dir, "--device", device, "--tp", tp, "--offload", 0.4, "--max-model-len", MAX_MODEL_LEN
    drafts = tiny_drafters["gguf" if tp == 1 else "official"], "none"
    env = SWITCHES | without_text
    with ExitStack() as stack:
        servers = [stack.enter_context(launched(*flags, "--draft", draft, env=env)) for draft in drafts]
        for server in servers:
            server.wait_for_log(READY)
        yield servers


@pytest.fixture(scope="module")
def goldens(tiny_dir):
    return {
        name: {key: array.tolist() for key, array in golden.items()} for name, golden in load_goldens(tiny_dir).items()
    }


def speculation_counts(server):
    """Rounds with drafts, drafts, accepted drafts, and then the rounds that accepted more than 0, 1, 2..."""
    families = text_string_to_metric_families(server.http.get("/metrics").text)
    found = {(each.name, each.labels.get("position")): each.value for family in families for each in family.samples}
    keys = [(name, None) for name in ("drafts", "draft_tokens", "accepted_tokens")]
    keys += [("accepted_tokens_per_pos", str(position)) for position in range(MOST_DRAFTS)]
    return np.array([found[f"vllm:spec_decode_num_{name}_total", position] for name, position in keys])


def last_record(server):
    return server.http.get("/v41/status").json()["recent_requests"][0]


def assert_same(pair, prompt, count, **fields):
    (tokens, rows, choice), (plain_tokens, plain_rows, plain) = (
        generate(each, prompt, count, **fields) for each in pair
    )
    assert tokens == plain_tokens
    np.testing.assert_array_equal(rows, plain_rows)
    assert (choice["text"], choice["finish_reason"]) == (plain["text"], plain["finish_reason"])
    return choice


def test_greedy_output_is_the_same_and_every_accepted_length_occurs(pair, goldens):
    drafting, plain = pair
    before, records = speculation_counts(drafting), []
    for name, count in REPLIES:
        assert_same(pair, goldens[name]["tokens"], count)
        records.append(last_record(drafting))
        rounds, drafted, accepted, *beyond = speculation_counts(drafting) - before
        rounds_by_length = -np.diff([rounds, *beyond, 0])
        if (rounds_by_length > 0).all():
            break
    print(f"rounds that accepted 0 to 5 drafts: {rounds_by_length}")
    assert (rounds_by_length > 0).all()
    assert (drafted, accepted) == (MOST_DRAFTS * rounds, sum(beyond))
    assert [sum(record[key] for record in records) for key in ("rounds", "accepted_tokens")] == [rounds, accepted]
    assert drafting.http.get("/v41/status").json()["drafter"]["tokens_per_round"] > 1
    assert plain.http.get("/v41/status").json()["drafter"] is None


def test_a_seed_gives_the_same_text(pair, goldens):
    assert_same(pair, goldens["p7"]["tokens"], 10, temperature=0.2, **SEEDED)


@at_tp_1
def test_a_seed_gives_the_same_text_at_full_temperature(pair, goldens):
    assert_same(pair, goldens["p7"]["tokens"], 10, temperature=1, **SEEDED)


@at_tp_1
def test_a_grammar_holds_within_a_round(pair, goldens):
    prompt, pattern = goldens["p7"]["tokens"], r"(abc){8}[0-9]"
    choice = assert_same(pair, prompt, 40, structured_outputs={"regex": pattern}, ignore_eos=False)
    assert re.fullmatch(pattern, choice["text"])
    assert last_record(pair[0])["accepted_tokens"] > 0


def end_and_continue_at_each_token(pair, prompt):
    """Returns how many of the replies ended within a round."""
    reply, cut_rounds = pair[1].complete(prompt, max_tokens=12)["token_ids"], 0
    for count in range(2, 12):
        by_token = reply.index(reply[count - 1]) == count - 1 and count % 2
        limits = {"count": 12, "stop_token_ids": [reply[count - 1]]} if by_token else {"count": count}
        salt = {"cache_salt": f"{len(prompt)} {count}"}
        choice = assert_same(pair, prompt, **limits, **salt)
        assert (choice["token_ids"], choice["finish_reason"]) == (reply[:count], "stop" if by_token else "length")
        record = last_record(pair[0])
        cut_rounds += 1 + record["rounds"] + record["accepted_tokens"] > count
        assert assert_same(pair, prompt + reply[:count], 1, **salt)["token_ids"] == [reply[count]]
        assert last_record(pair[0])["cached_tokens"] == len(prompt) + count - 1
    return cut_rounds


@at_tp_1
def test_a_reply_can_end_within_a_round_and_be_continued_from_there(pair, goldens):
    # FP16 can leave the continuation that the drafter knows, and then one prompt is not enough.
    cut_rounds = (end_and_continue_at_each_token(pair, goldens[name]["tokens"]) for name in ("p7", *SPARE_PROMPTS))
    assert any(total >= 2 for total in accumulate(cut_rounds))


@at_tp_1
def test_a_request_with_one_token_left_counts_no_drafts(pair, goldens):
    before = speculation_counts(pair[0])
    for _ in range(2):
        pair[0].complete(goldens["p7"]["tokens"], max_tokens=1)
    assert last_record(pair[0])["cached_tokens"] == 6
    assert (speculation_counts(pair[0]) == before).all()


@at_tp_1
def test_drafts_stop_at_the_end_of_the_context(pair, goldens):
    prompt = goldens["p1101"]["tokens"][: MAX_MODEL_LEN - 9]
    assert len(assert_same(pair, prompt, 9)["token_ids"]) == 9
