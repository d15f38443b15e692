"""The prefix cache through real servers. What a resumed request answers is compared with a cold run of it."""

import itertools
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.conformance_rule import FP16, FP32, OUTLIER, position_errors
from tests.plugin.server import textless
from tests.plugin.server.faults import HELD_PROMPT, NAN_PROMPT, RELEASE
from tests.plugin.server.harness import MODEL, fault_environment, launched, serving, wait_until
from tests.plugin.server.logprobs import WHOLE_VOCABULARY
from v41.checkpoint.synth import TINY

CHUNK = 201
REPLAY = (TINY.window - 1) * TINY.layers + 1
SETUPS = [("cpu", 1), *(pytest.param(("cuda", tp), marks=pytest.mark.gpu) for tp in (1, 4))]
FEW = 4

_salts = (f"salt {number}" for number in itertools.count())


def text(seed, count):
    return np.random.default_rng(seed).integers(10, 200, count).tolist()


@pytest.fixture(scope="module", params=SETUPS, ids=lambda setup: "{}-tp{}".format(*setup))
def setup(request):
    return request.param


@pytest.fixture(scope="module")
def flags(setup, synth_dir):
    return (
        "--model",
        synth_dir,
        "--device",
        setup[0],
        "--tp",
        setup[1],
        "--chunk",
        CHUNK,
        "--offload",
        0.4,
        "--max-model-len",
        16384,
    )


@pytest.fixture(scope="module")
def caching(flags, tmp_path_factory):
    env = fault_environment(tmp_path_factory.mktemp("plugins"), textless) | {"VLLM_V41_KV_HOT_POSITIONS": "256"}
    with serving(*flags, env=env) as server:
        yield server


class Reply:
    def __init__(self, server, prompt, count=FEW, **fields):
        fields |= {"max_tokens": count, "logprobs": WHOLE_VOCABULARY, "return_tokens_as_token_ids": True}
        response = server.post_completion(prompt, **fields)
        assert response.status_code == 200, response.text
        (choice,) = response.json()["choices"]
        self.prompt, self.tokens = prompt, choice["token_ids"]
        self.history = prompt + self.tokens
        self.cached = response.json()["usage"]["prompt_tokens_details"]["cached_tokens"]
        rows = choice["logprobs"]["top_logprobs"]
        self.rows = np.array([[row[f"token_id:{token}"] for token in range(len(row))] for row in rows])


@pytest.fixture
def assert_as_cold(setup):
    rule = FP32 if setup[0] == "cpu" else FP16

    def check(server, *replies):
        errors = []
        for reply in replies:
            cold = Reply(server, reply.prompt, len(reply.tokens), cache_salt=next(_salts))
            assert cold.cached == 0
            # Rows are comparable up to the first token that a near-tie has decided differently.
            same = 1 + sum(cold.tokens[: end + 1] == reply.tokens[: end + 1] for end in range(len(reply.tokens)))
            errors += list(position_errors(reply.rows[:same], cold.rows[:same]))
        print(f"errors against a cold run: {np.round(errors, 4)}")
        assert np.median(errors) <= rule.median
        assert np.mean(np.array(errors) > OUTLIER) <= rule.outlier_share

    return check


def last_record(server):
    return server.http.get("/v41/status").json()["recent_requests"][0]


def test_a_repeat_after_a_long_answer_and_a_follow_up(caching, assert_as_cold):
    first = Reply(caching, text(0, 151), 270)  # longer than a window ring
    layers = caching.metric("v41_token_layers_total")
    one_token = Reply(caching, first.prompt, 1)
    assert caching.metric("v41_token_layers_total") - layers == TINY.layers
    assert caching.http.get("/health_generate").status_code == 200  # its pass must touch no conversation
    again = Reply(caching, first.prompt)
    assert (first.cached, one_token.cached, again.cached) == (0, 150, 150)
    np.testing.assert_array_equal(again.rows, first.rows[:FEW])

    # A cold run prefills what was decoded, which tips the odd rounding. The rule's median needs its 32 rows.
    follow_up = Reply(caching, first.history + text(1, 20), 32)
    assert follow_up.cached == len(first.history) - 1
    assert_as_cold(caching, follow_up)


def test_a_history_with_the_reasoning_stripped(caching, assert_as_cold):
    def chat(messages):
        body = {"model": MODEL, "messages": messages, "max_tokens": FEW, "temperature": 0, "return_token_ids": True}
        return caching.http.post("/v1/chat/completions", json=body).json()

    question = [{"role": "user", "content": "Why is the sky blue? " * 4}]
    messages = [*question, {"role": "assistant", "content": "Scattering."}, {"role": "user", "content": "And Mars?"}]
    first, second = chat(question), chat(messages)
    prompt, history = first["prompt_token_ids"], second["prompt_token_ids"]
    assert history[: len(prompt)] != prompt  # the turn no longer opens a thinking block
    assert second["usage"]["prompt_tokens_details"]["cached_tokens"] == len(prompt) - 1
    assert_as_cold(caching, Reply(caching, history))


def test_edits_and_a_shared_system_prompt(caching, assert_as_cold):
    original = text(2, 1300)
    Reply(caching, original, 1)
    replies = []
    for shared, rest in [(1291, original[1292:]), (1100, original[1101:]), (951, text(3, 9))]:
        replies.append(Reply(caching, [*original[:shared], 5, *rest]))
        assert 0 < shared - REPLAY <= replies[-1].cached <= shared
        assert f"up to token {shared:,}" in last_record(caching)["cache"]
    assert_as_cold(caching, *replies)
    counts = caching.metrics()
    assert min(counts[f"v41_kv_{name}_total"] for name in ("hits", "misses", "loaded_bytes", "mirrored_bytes")) > 0


def test_three_chats_in_turn_with_titles_between(caching, assert_as_cold):
    chats = [Reply(caching, text(10 + number, 130 + number)) for number in range(3)]
    for turn in range(2):
        for number, chat in enumerate(chats):
            Reply(caching, [1, turn, number, *chat.prompt[:9]], 1)
            chats[number] = Reply(caching, chat.history + text(turn, 5 + number))
            assert chats[number].cached == len(chat.history) - 1
    assert_as_cold(caching, *chats)


def test_a_disconnect_stops_a_prefill_and_the_retry_goes_on_from_there(caching, assert_as_cold):
    prompt = text(4, 12_000)
    with caching.http.stream("POST", "/v1/completions", json={"model": MODEL, "prompt": prompt, "stream": True}):
        wait_until(lambda: (caching.http.get("/v41/status").json()["running"] or {}).get("computed_tokens", 0) > REPLAY)
    wait_until(lambda: last_record(caching)["end"] == "abort")
    reached = last_record(caching)["computed_tokens"]
    assert CHUNK <= reached < len(prompt) // 2
    retry = Reply(caching, prompt[: reached + 600])  # all of it would only take longer
    assert reached - REPLAY // 2 <= retry.cached <= reached  # snapshots lie no further apart
    assert_as_cold(caching, retry)


def test_salts_isolate_and_scoring_a_prompt_reuses_nothing(caching):
    prompt = text(5, 30)
    before = [caching.metric(f"vllm:prefix_cache_{name}_total") for name in ("queries", "hits")]
    assert [Reply(caching, prompt, 1, cache_salt=salt).cached for salt in ("a", "b", None, "a")] == [0, 0, 0, 29]
    assert Reply(caching, prompt, 1, prompt_logprobs=1).cached == 0
    after = [caching.metric(f"vllm:prefix_cache_{name}_total") for name in ("queries", "hits")]
    assert np.subtract(after, before).tolist() == [4 * 30, 29]


def test_queued_requests_resume_from_the_one_before(caching):
    response = caching.post_completion(text(6, 40), n=3, temperature=1, max_tokens=1)
    assert response.status_code == 200, response.text
    records = caching.http.get("/v41/status").json()["recent_requests"][:3]
    assert [record["cached_tokens"] for record in records] == [39, 39, 0]


def test_a_request_counts_from_its_arrival_in_the_middle_of_a_step(caching):
    """It is here for this server's single rank, with which the scheduler hears nothing during a step."""

    def status():
        return caching.http.get("/v41/status").json()

    def counts():
        return [caching.metric(f"vllm:num_requests_{kind}") for kind in ("running", "waiting")]

    queue_seconds_before = caching.metric("vllm:request_queue_time_seconds_sum")
    with ThreadPoolExecutor() as clients:
        try:
            clients.submit(caching.complete, HELD_PROMPT, max_tokens=1)
            wait_until(lambda: status()["running"])
            waiter = clients.submit(caching.complete, text(9, 20), max_tokens=1, request_id="the-latecomer")
            wait_until(lambda: status()["queued"] == 1)
            began = time.monotonic()
            time.sleep(0.5)
            assert counts() == [1, 1]
            waited = time.monotonic() - began
        finally:
            (next(caching.temporary.glob("v41-*")) / RELEASE).touch()
        waiter.result()
    record = status()["recent_requests"][0]
    assert "the-latecomer" in record["id"] and record["queue_seconds"] >= waited
    assert caching.metric("vllm:request_queue_time_seconds_sum") - queue_seconds_before >= waited
    assert caching.post_completion([-1]).status_code == 400
    assert (counts(), status()["queued"]) == ([0, 0], 0)


def test_a_request_that_met_nan_leaves_nothing_behind(caching):
    for _ in range(2):
        assert caching.post_completion(NAN_PROMPT + text(7, 20)).status_code == 500
        assert last_record(caching)["cached_tokens"] == 0


def test_restarts_and_the_state_folder(flags, tmp_path, assert_as_cold):
    flags = *flags, "--state-dir", tmp_path
    with serving(*flags) as server:
        first = Reply(server, text(8, 301))
        server.process.terminate()
        assert server.wait_for_exit() == 0
    with serving(*flags, "--tp", 2) as server:
        assert Reply(server, first.prompt, 1).cached == 0  # as `--tp` is a suspect in a search for a fault
        with launched(*flags) as second:
            assert second.wait_for_exit() == 2
            assert "Another v41 server is using the state folder" in second.log and "Starting" not in second.log
        server.process.send_signal(signal.SIGKILL)
        wait_until(lambda: server.processes() is None and not server.leftovers())
    (tmp_path / "snapshots" / "damaged.kv").write_text("not a snapshot")
    with serving(*flags) as server:
        again = Reply(server, first.prompt)
        assert again.cached == 300
        assert "on disk" in last_record(server)["cache"]
        np.testing.assert_array_equal(again.rows, first.rows)
        assert server.log.count("Skipping a damaged snapshot file") == 1
        follow_up = Reply(server, first.history + text(9, 10))
        assert follow_up.cached == len(first.history) - 1
        assert_as_cold(server, follow_up)


def test_a_full_store_keeps_the_incoming_chat_and_the_disk_can_be_off(flags, tmp_path):
    with serving(
        *flags,
        "--state-dir",
        tmp_path,
        "--cache-disk",
        0,
        "--cache-ram",
        0,
        "--max-model-len",
        256,
        "--max-num-seqs",
        1,
    ) as server:
        chats = [text(20 + number, 20) for number in range(8)]
        assert [Reply(server, chat, 1).cached for chat in [*chats, chats[0]]] == [0] * 9  # so it is full
        chats = [Reply(server, chat, 1) for chat in chats[1:3]]
        for turn in range(6):
            before = chats[turn % 2]
            chats[turn % 2] = Reply(server, [*before.history, 5, 6], 1)
            assert chats[turn % 2].cached == len(before.history) - 1
    assert not (tmp_path / "snapshots").exists()
