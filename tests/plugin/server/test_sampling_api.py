"""Each sampling field has its effect through the server, or gets a 400."""

import math
import re

import pytest

from tests.plugin.server.harness import MODEL
from tests.plugin.server.shared_server import CHAT, MAX_MODEL_LEN, PROMPT
from v41.checkpoint.files import open_checkpoint

HOT = {"temperature": 2, "seed": 1}


@pytest.fixture(scope="module")
def checkpoint(synth_dir):
    return open_checkpoint(synth_dir)


@pytest.fixture(scope="module")
def greedy(server):
    return tokens(server)


def tokens(server, prompt=PROMPT, **fields):
    return server.complete(prompt, **fields)["token_ids"]


def scored(server, prompt=PROMPT, **fields):
    return server.complete(prompt, return_tokens_as_token_ids=True, **fields)


def test_a_seed_repeats_a_reply(server, greedy):
    first = tokens(server, **HOT)
    assert first == tokens(server, **HOT) != greedy
    assert first != tokens(server, temperature=2, seed=-(2**63))
    assert tokens(server, temperature=2) != tokens(server, temperature=2)


@pytest.mark.parametrize("narrow", [{"top_k": 1}, {"top_p": 1e-6}, {"min_p": 1}], ids=str)
def test_the_narrowest_truncation_is_greedy(server, greedy, narrow):
    assert tokens(server, **HOT, **narrow) == greedy


def test_bias_and_allowed_tokens(server):
    assert set(tokens(server, logit_bias={"77": 100})) == {77}
    assert set(tokens(server, allowed_token_ids=[70, 71], **HOT)) <= {70, 71}


def test_penalties_reach_the_sampler(server):
    """Each greedy choice is the best of the reported log-probabilities, less the penalties on the reply so far."""
    allowed, frequency, presence = [70, 71, 72], 2.0, -1.5
    request = {"max_tokens": 12, "allowed_token_ids": allowed, "logprobs": 3, "logprob_token_ids": allowed}
    choice = scored(server, **request, frequency_penalty=frequency, presence_penalty=presence)
    reply = choice["token_ids"]
    for step, row in enumerate(choice["logprobs"]["top_logprobs"]):
        counts = {token: reply[:step].count(token) for token in allowed}
        scores = {t: row[f"token_id:{t}"] - frequency * count - presence * (count > 0) for t, count in counts.items()}
        assert reply[step] == max(scores, key=scores.get)
    assert reply != tokens(server, **request)


def test_the_repetition_penalty_counts_prompt_and_reply(server):
    bias = {str(PROMPT[1]): 100, "70": 70, "71": 40}
    assert tokens(server, logit_bias=bias, repetition_penalty=100, max_tokens=2) == [70, 71]


def test_bad_words(server):
    (x,), (y,) = server.encode("#"), server.encode("$")
    bias = {"logit_bias": {str(x): 100, str(y): 50}, "max_tokens": 4}
    assert tokens(server, **bias, bad_words=["#"]) == [y] * 4
    assert server.encode("##") == [x, x]
    assert tokens(server, **bias, bad_words=["##"]) == [x, y, x, y]


def test_stopping(server, checkpoint):
    eos, (sign,) = checkpoint.eos_token_id, server.encode("#")
    wants_to_end = {"logit_bias": {str(eos): 100}}
    assert tokens(server, **wants_to_end) == [eos] * 6
    assert tokens(server, **wants_to_end, ignore_eos=False) == [eos]
    assert tokens(server, **wants_to_end, ignore_eos=False, min_tokens=3).index(eos) == 3
    assert tokens(server, logit_bias={"77": 100}, stop_token_ids=[77], min_tokens=2).index(77) == 2
    by_text = server.complete(PROMPT, allowed_token_ids=[sign], stop="##")
    assert (by_text["text"], by_text["finish_reason"], by_text["stop_reason"]) == ("", "stop", "##")


def test_grammars(server):
    request = {**HOT, "ignore_eos": False, "max_tokens": 30}
    pattern = r"[0-9]{3}-[ab]"
    assert re.fullmatch(pattern, server.complete(PROMPT, **request, structured_outputs={"regex": pattern})["text"])
    choice = server.complete(PROMPT, **request, min_tokens=20, structured_outputs={"choice": ["yes", "no"]})
    assert choice["text"] in ("yes", "no")


def test_a_grammar_starts_where_thinking_ends(server):
    (start,), (end,), (x,), (y,) = (server.encode(text) for text in ("<think>", "</think>", "#", "$"))
    request = {"logit_bias": {str(x): 100}, "thinking_token_budget": 2, "structured_outputs": {"choice": ["$"]}}
    assert tokens(server, [*PROMPT, start], **request, ignore_eos=False)[:4] == [x, x, end, y]


def test_a_thinking_budget_ends_the_thinking(server):
    (end,) = server.encode("</think>")
    fields = {"thinking_token_budget": 3, "allowed_token_ids": [70], "return_token_ids": True}
    reply = server.openai.chat.completions.create(
        model=MODEL, messages=CHAT, max_tokens=6, reasoning_effort="low", extra_body=fields
    ).choices[0]
    assert reply.token_ids == [70, 70, 70, end, 70, 70]
    assert reply.message.reasoning and reply.message.content


def test_a_model_that_wants_to_end_at_once_still_answers(server, checkpoint):
    eos, (end,) = checkpoint.eos_token_id, server.encode("</think>")
    fields = {"logit_bias": {str(eos): 100, "70": 50}, "return_token_ids": True}
    request = {"model": MODEL, "messages": CHAT, "reasoning_effort": "low", "extra_body": fields}
    reply = server.openai.chat.completions.create(**request).choices[0]
    assert (reply.token_ids, reply.finish_reason) == ([end, 70, eos], "stop")
    output = {"type": "json_schema", "json_schema": {"name": "output", "schema": {"enum": [1]}}}
    assert server.openai.chat.completions.create(**request, response_format=output).choices[0].message.content == "1"


def test_chat_and_responses_give_the_scores_of_a_completion(server):
    fields = {"temperature": 0, "top_logprobs": 2, "max_tokens": 3, "allowed_token_ids": [70, 71]}
    asked = {"messages": CHAT, "logprobs": True, "prompt_logprobs": 0, "return_token_ids": True, **fields}
    chat = server.http.post("/v1/chat/completions", json=asked).json()
    plain = scored(
        server, chat["prompt_token_ids"], max_tokens=3, logprobs=0, prompt_logprobs=0, allowed_token_ids=[70, 71]
    )
    entries = chat["choices"][0]["logprobs"]["content"]
    assert [entry["logprob"] for entry in entries] == plain["logprobs"]["token_logprobs"]
    assert chat["prompt_logprobs"] == plain["prompt_logprobs"]
    assert [len(entry["top_logprobs"]) for entry in entries] == [2] * 3

    asked = {"input": CHAT, "max_output_tokens": 3, "top_logprobs": 2, "logit_bias": {"70": 100}}
    (part,) = server.http.post("/v1/responses", json=asked).json()["output"][0]["content"]
    assert "".join(entry["token"] for entry in part["logprobs"]) == part["text"] != ""


def test_logprobs_are_the_models_own(server, checkpoint, greedy):
    (whole,) = scored(server, max_tokens=1, logprobs=-1)["logprobs"]["top_logprobs"]
    assert len(whole) == checkpoint.geometry.vocab_size
    assert sum(map(math.exp, whole.values())) == pytest.approx(1, abs=1e-4)
    ranking = sorted(whole, key=whole.get, reverse=True)
    assert ranking[0] == f"token_id:{greedy[0]}"

    worst = ranking[-1].removeprefix("token_id:")
    (top,) = scored(server, max_tokens=1, logprobs=3, logit_bias={worst: 100}, **HOT)["logprobs"]["top_logprobs"]
    assert top == {token: whole[token] for token in [ranking[-1], *ranking[:3]]}


def test_chat_logprobs_need_no_max_tokens(server, checkpoint):
    bias = {str(checkpoint.eos_token_id): 100}
    reply = server.openai.chat.completions.create(
        model=MODEL, messages=CHAT, logprobs=True, top_logprobs=20, logit_bias=bias
    )
    assert [len(entry.top_logprobs) for entry in reply.choices[0].logprobs.content] == [20]


def test_echo_scores_each_prompt_token_by_its_prefix(server):
    echoed = scored(server, max_tokens=0, echo=True, logprobs=0)["logprobs"]["token_logprobs"]
    assert len(echoed) == len(PROMPT) and echoed[0] is None
    for position in (1, 13, len(PROMPT) - 1):
        alone = scored(server, PROMPT[:position], max_tokens=1, logprobs=0, allowed_token_ids=[PROMPT[position]])
        assert echoed[position] == pytest.approx(alone["logprobs"]["token_logprobs"][0], abs=0.05)
    assert server.complete([0], prompt_logprobs=1)["prompt_logprobs"] == [None]


OUT_OF_RANGE = 1 << 20


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"prompt": [0, OUT_OF_RANGE]}, "vocab"),
        ({"prompt": [0, -1]}, "prompt"),
        ({"prompt": []}, "prompt"),
        ({"prompt": [[]]}, "prompt"),
        ({"prompt": [0] * (MAX_MODEL_LEN + 1)}, "length"),
        ({"logit_bias": {str(OUT_OF_RANGE): 1}}, "logit_bias"),
        ({"logit_bias": {"-1": 1}}, "logit_bias"),
        ({"allowed_token_ids": [OUT_OF_RANGE]}, "allowed_token_ids"),
        ({"allowed_token_ids": []}, "allowed_token_ids"),
        ({"stop_token_ids": [OUT_OF_RANGE], "min_tokens": 1}, "stop_token_ids"),
        ({"logprobs": 1, "logprob_token_ids": [OUT_OF_RANGE]}, "logprob_token_ids"),
        ({"logprobs": OUT_OF_RANGE}, "logprobs"),
        ({"logprobs": -1, "max_tokens": 10_000}, "log-probabilities"),
        ({"prompt_logprobs": -1, "prompt": [0] * 10_000}, "log-probabilities"),
        ({"repetition_penalty": 1e300}, "repetition_penalty"),
        ({"top_k": 10**30, "temperature": 1}, "top_k"),
        ({"thinking_token_budget": 10**30}, "thinking_token_budget"),
        ({"allowed_token_ids": [77], "stop_token_ids": [77], "min_tokens": 1}, "No token is allowed"),
        ({"use_beam_search": True, "n": 2}, "beam search"),
        ({"length_penalty": 2}, "length_penalty"),
        ({"best_of": 2}, "best_of"),
        ({"guided_regex": "a"}, "guided_regex"),
        ({"structured_outputs": {"json_object": True, "disable_any_whitespace": True}}, "disable_any_whitespace"),
        ({"suffix": "the end"}, "suffix"),
        ({"watermarking": True}, "watermarking"),
        ({"vllm_xargs": {"a": 1}}, "vllm_xargs"),
        ({"kv_transfer_params": {"do_remote_decode": True}}, "kv_transfer_params"),
        ({"routed_experts_prompt_start": 1}, "routed_experts_prompt_start"),
        ({"trace_decode_token_ids": [1]}, "trace_decode_token_ids"),
        ({"prompt_logprobs": 1, "prompt_logprob_start": 1}, "prompt_logprob_start"),
        ({"detokenize": False}, "detokenize"),
    ],
    ids=lambda value: "+".join(value) if isinstance(value, dict) else "",
)
def test_a_request_that_cannot_be_honoured_gets_a_400(server, greedy, fields, named):
    response = server.post_completion(**{"prompt": PROMPT, **fields})
    assert response.status_code == 400
    assert named in response.json()["error"]["message"]
    assert tokens(server, max_tokens=1) == greedy[:1]


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/chat/completions", {"messages": CHAT, "max_tokens": 1, "use_beam_search": True}),
        ("/v1/messages", {"messages": CHAT, "max_tokens": 1, "bad_words": ["a"]}),
        ("/v1/responses", {"input": "Hello", "max_output_tokens": 1, "bad_words": ["a"]}),
    ],
)
def test_no_route_drops_a_sampling_field(server, path, body):
    response = server.http.post(path, json={"model": MODEL, **body})
    assert response.status_code == 400
    assert "is not supported" in response.text


@pytest.mark.parametrize("content", [b"{", b"[]", b"\xff", b""])
def test_a_body_that_is_no_json_object_gets_a_400(server, content):
    headers = {"Content-Type": "application/json"}
    assert server.http.post("/v1/completions", content=content, headers=headers).status_code == 400
