"""Several requests at once through the real server, with offload, the drafter, packed KV and grammars."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from itertools import cycle
from random import Random

import pytest

from tests.plugin.server.faults import NAN_PROMPT
from tests.plugin.server.harness import MODEL, fault_environment, serving, wait_until
from tests.plugin.server.logprobs import uncached

SETUPS = [("cpu", 1), ("cpu", 4), *(pytest.param(("cuda", tp), marks=pytest.mark.gpu) for tp in (1, 4))]
SWITCHES = {"VLLM_V41_PACKED_KV": "1", "VLLM_V41_KV_HOT_POSITIONS": "256"}
# An endless reply ends with the context, and a GPU gets through 4,096 tokens in a few seconds.
CONTEXTS = {"cpu": 4096, "cuda": 16384}
LONG_PROMPT_TOKENS = 3096
# How many mixes and requests in each, and the longest prompt and reply. The longest prompt takes several chunks.
SIZES = {
    ("cpu", 1): (1, 5, 300, 6),
    ("cpu", 4): (1, 3, 130, 3),
    ("cuda", 1): (6, 10, 3000, 60),
    ("cuda", 4): (1, 5, 3000, 16),  # ranks that share a card take turns at every collective, so their rounds are slow
}
TOKENS = range(3, 200)
STYLES = [
    {},
    {"structured_outputs": {"regex": "(ab|c[0-9]){40}"}, "ignore_eos": False},
    {"temperature": 1, "seed": 5, "top_p": 0.9},
    {"temperature": 0.7, "seed": 6, "presence_penalty": 0.4, "priority": -1},
    {"prompt_logprobs": 1, "priority": 1},
]
DEAD_GRAMMAR = {"structured_outputs": {"regex": "abc"}, "allowed_token_ids": [0], "ignore_eos": False}

at_tp_1 = pytest.mark.parametrize("setup", [SETUPS[0], SETUPS[2]], indirect=True, ids=["cpu-tp1", "cuda-tp1"])


@pytest.fixture(scope="module", params=SETUPS, ids=lambda setup: "{}-tp{}".format(*setup))
def setup(request):
    return request.param


@pytest.fixture(scope="module")
def server(setup, tiny_dir, tiny_drafters, tmp_path_factory):
    device, tp = setup
    flags = "--model", tiny_dir, "--draft", tiny_drafters["gguf"], "--device", device, "--tp", tp, "--offload", 0.4
    sizes = "--max-model-len", CONTEXTS[device], "--chunk", 128 if device == "cpu" else 1024
    with serving(*flags, *sizes, env=SWITCHES | fault_environment(tmp_path_factory.mktemp("faults"))) as server:
        yield server


def status(server):
    return server.http.get("/v41/status").json()


def wait_for_requests(server, running):
    """Waits until that many run and none waits. Requests that both wait for a first step may take it in any order."""

    def counts():
        found = status(server)
        return len(found["running_requests"]), found["queued"]

    wait_until(lambda: counts() == (running, 0))


def bits(server, prompt, **fields):
    choice = server.complete(prompt, logprobs=3, return_tokens_as_token_ids=True, **uncached() | fields)
    return choice["token_ids"], choice["logprobs"]["top_logprobs"], choice["prompt_logprobs"]


@contextmanager
def endless_reply(server, prompt, **fields):
    """A request that runs until its client hangs up, on leaving the context."""
    body = {"model": MODEL, "prompt": prompt, "max_tokens": max(CONTEXTS.values()), "ignore_eos": True}
    with server.http.stream("POST", "/v1/completions", json=body | fields | {"stream": True}) as response:
        assert response.status_code == 200
        yield


def test_random_mixes_give_each_request_the_bits_that_it_gets_alone(server, setup):
    mixes, count, longest_prompt, longest_reply = SIZES[setup]
    for random in map(Random, range(mixes)):
        lengths = [longest_prompt, *(random.randint(1, longest_prompt // 4) for _ in range(count - 1))]
        requests = [
            (random.choices(TOKENS, k=length), {"max_tokens": random.randint(3, longest_reply), **style})
            for length, style in zip(lengths, cycle(STYLES))
        ]
        assert mixed_bits(server, requests, random) == [bits(server, prompt, **fields) for prompt, fields in requests]
    assert status(server)["experts"]["hit_rate"] < 1
    assert status(server)["drafter"]["tokens_per_round"] is not None


def mixed_bits(server, requests, random):
    """Sends `requests` at random times, among others that are cancelled or fail."""

    def after(seconds, send, *arguments, **fields):
        time.sleep(seconds)
        return send(server, *arguments, **fields)

    def cancel(server, prompt, seconds):
        with endless_reply(server, prompt):
            time.sleep(seconds)

    with ThreadPoolExecutor(len(requests) + 4) as clients, endless_reply(server, [5, 6]):
        wait_for_requests(server, 1)

        def send(*arguments, **fields):
            return clients.submit(after, random.random(), *arguments, **fields)

        replies = [send(bits, prompt, **fields) for prompt, fields in requests]
        cancels = [send(cancel, random.choices(TOKENS, k=length), random.random()) for length in (4, 1500)]
        post = type(server).post_completion
        failures = [send(post, NAN_PROMPT), send(post, [7, 8], **DEAD_GRAMMAR)]
        assert [failure.result().status_code for failure in failures] == [500, 400]
        for cancelled in cancels:
            cancelled.result()
        found = [reply.result() for reply in replies]
        assert status(server)["running_requests"], "the endless reply ran beside all the others"
    wait_for_requests(server, 0)
    return found


@at_tp_1
def test_a_short_request_overtakes_a_long_prompt_and_the_status_shows_both(server, setup):
    long = Random(1).choices(TOKENS, k=LONG_PROMPT_TOKENS)
    with ExitStack() as streams:
        for count, prompt in enumerate(([5, 6], long), start=1):
            streams.enter_context(endless_reply(server, prompt))
            wait_for_requests(server, count)
        wait_until(lambda: server.metric("vllm:num_requests_running") == 2)
        server.complete([9, 10, 11], max_tokens=2)
        reply, reader, *_ = status(server)["running_requests"]
        assert (reply["prompt_tokens"], reader["prompt_tokens"]) == (2, len(long))
        if setup[0] == "cpu":  # a GPU reads the whole prompt before a client can see it
            assert reader["computed_tokens"] < len(long) - 1
    wait_for_requests(server, 0)
    assert [record["end"] for record in status(server)["recent_requests"][:3]] == ["abort", "abort", "length"]


@pytest.mark.parametrize("setup", SETUPS[:1], indirect=True, ids=["cpu-tp1"])
def test_a_request_with_a_slot_counts_as_queued_until_its_first_step(server):
    """Not on a GPU, which would have read the first prompt before the second arrives."""
    first, second = (Random(seed).choices(TOKENS, k=LONG_PROMPT_TOKENS + seed) for seed in (3, 4))
    with endless_reply(server, first):
        wait_for_requests(server, 1)
        with endless_reply(server, second):
            server.complete([9, 10], max_tokens=1)  # which reaches the scheduler later, and runs
            found = status(server)
    assert [request["prompt_tokens"] for request in found["waiting_requests"]] == [len(second)]
    wait_for_requests(server, 0)


@at_tp_1
def test_the_replies_of_one_request_share_its_prompt(server):
    prompt, sampled = Random(2).choices(TOKENS, k=140), {"temperature": 1, "max_tokens": 3}
    choices = server.post_completion(prompt, n=3, seed=11, **sampled).json()["choices"]
    assert sorted(record["cached_tokens"] for record in status(server)["recent_requests"][:3]) == [0, 139, 139]
    alone = [server.complete(prompt, seed=11 + index, **sampled)["token_ids"] for index in range(3)]
    assert [choice["token_ids"] for choice in sorted(choices, key=lambda choice: choice["index"])] == alone


def test_replies_that_end_by_their_length_waste_no_round(server):
    """So the batcher asks for the very rounds that the ranks have launched ahead."""
    discarded = server.metric("v41_rounds_discarded_total")
    assert server.post_completion([9], n=2, seed=1, temperature=1, max_tokens=10).status_code == 200
    assert server.metric("v41_rounds_discarded_total") == discarded


def test_a_cancel_discards_the_round_that_ran_ahead(server):
    """No round runs ahead of a stop token, so this reply may not have one."""
    rounds, discarded = (server.metric(f"v41_{name}_total") for name in ("rounds", "rounds_discarded"))
    with endless_reply(server, [9], allowed_token_ids=[5, 6]):
        wait_until(lambda: server.metric("v41_rounds_total") > rounds + 2)
    wait_for_requests(server, 0)
    assert server.complete([9], max_tokens=1)["token_ids"]  # the ranks have taken the cancel by then
    assert server.metric("v41_rounds_discarded_total") == discarded + 1
