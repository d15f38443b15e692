"""Images through the real server: the goldens, and the prefix cache in RAM and across a restart."""

import io
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image, ImageOps

from tests.conformance_rule import FP16, FP32, position_errors
from tests.data_files import VISION_DIR
from tests.plugin.server.harness import LOG_TAIL, serving
from tests.plugin.server.logprobs import WHOLE_VOCABULARY, uncached
from tests.vision import FACTS, assert_sees, golden_of, image_url, with_images

GREEDY_TOKENS = 8
# Device, TP, layout, chunk. Each size of chunk ends inside a span.
SETUPS = [
    pytest.param(("cpu", 1, "B", 301), marks=pytest.mark.xdist_group("images-tp1")),
    pytest.param(("cpu", 4, "A", 45), marks=pytest.mark.xdist_group("images-tp4")),
    pytest.param(("cpu", 1, "A", 301), marks=pytest.mark.soak),
    pytest.param(("cpu", 4, "B", 45), marks=pytest.mark.soak),
    pytest.param(("cuda", 1, "B", 301), marks=pytest.mark.gpu),
    pytest.param(("cuda", 4, "A", 45), marks=pytest.mark.gpu),
]
ALONE = [setup for setup in SETUPS if setup.values[0][1] == 1]


def flags_of(setup, seeing_dirs):
    device, tp, layout, chunk = setup
    return "--model", seeing_dirs[layout], "--device", device, "--tp", tp, "--chunk", chunk, "--offload", 0.4


def ask(server, messages, tokens=1, **fields):
    body = {"messages": messages, "max_tokens": tokens, "temperature": 0, "thinking": False, "ignore_eos": True}
    body |= {"logprobs": True, "top_logprobs": WHOLE_VOCABULARY, "return_tokens_as_token_ids": True}
    response = server.http.post("/v1/chat/completions", json=body | {"return_token_ids": True} | fields)
    assert response.status_code == 200, f"{response.text}\n{server.log[-LOG_TAIL:]}"
    return response.json()


def reply_rows(reply):
    rows = (
        {top["token"]: top["logprob"] for top in row["top_logprobs"]}
        for row in reply["choices"][0]["logprobs"]["content"]
    )
    return np.array([[row[f"token_id:{token}"] for token in range(len(row))] for row in rows], dtype=np.float32)


def cached(reply):
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def encoded(server):
    return server.metrics()["v41_images_encoded_total"]


def assert_meets_the_goldens(server, name, rule):
    """Returns the greedy reply, which skips in the decoder and may resume. The scored one runs every position."""
    golden, messages = golden_of(name), with_images(FACTS["prompts"][name]["messages"])
    greedy = ask(server, messages, GREEDY_TOKENS)
    scored = ask(server, messages, prompt_logprobs=WHOLE_VOCABULARY, return_prompt_text=True)
    assert scored["prompt_token_ids"] == golden["tokens"].tolist()
    assert scored["prompt_text"] == FACTS["prompts"][name]["text"]
    last_rows = scored["prompt_logprobs"][1:][-len(golden["logits"]) :]
    rows = [[row[str(token)]["logprob"] for token in range(len(row))] for row in last_rows]
    on_path = np.cumprod(greedy["choices"][0]["token_ids"] == golden["greedy"][:GREEDY_TOKENS])
    assert on_path.all() or rule is FP16
    assert_sees(golden, np.concatenate([rows, reply_rows(scored)]), reply_rows(greedy)[: on_path.sum() + 1], rule)
    return greedy


@pytest.mark.parametrize("setup", [setup for setup in SETUPS if setup not in ALONE], ids=str)
def test_several_ranks_meet_the_goldens_and_other_requests_change_no_bit(setup, seeing_dirs, without_text):
    rule = FP32 if setup[0] == "cpu" else FP16
    with serving(*flags_of(setup, seeing_dirs), env=without_text) as server:
        alone = assert_meets_the_goldens(server, "two", rule)
        assert encoded(server) == 2
        two, text = with_images(FACTS["prompts"]["two"]["messages"]), [{"role": "user", "content": "Hello"}]
        with ThreadPoolExecutor() as pool:
            jobs = [pool.submit(ask, server, each, GREEDY_TOKENS, **uncached()) for each in (text, two)]
    np.testing.assert_array_equal(reply_rows(jobs[1].result()), reply_rows(alone))
    assert jobs[0].result()["usage"]["completion_tokens"] == GREEDY_TOKENS


@pytest.mark.parametrize("setup", ALONE, ids=str)
def test_the_goldens_and_the_cache_across_a_restart(setup, seeing_dirs, without_text, tmp_path):
    rule, flags = FP32 if setup[0] == "cpu" else FP16, (*flags_of(setup, seeing_dirs), "--state-dir", tmp_path)
    ImageOps.mirror(Image.open(VISION_DIR / "tall.png")).save(mirrored := io.BytesIO(), "PNG")
    Image.open(VISION_DIR / "tall.png").save(as_webp := io.BytesIO(), "WEBP", lossless=True)

    def chat(image, question="Which?"):
        return [{"role": "user", "content": ["Look at this one.", image_url(image), question]}]

    with serving(*flags, env=without_text) as server:
        for name in ("one", "two"):
            assert_meets_the_goldens(server, name, rule)
        first, before = ask(server, chat("tall.png")), encoded(server)
        span_start = first["prompt_token_ids"].index(FACTS["image_token_id"])
        other = ask(server, chat(mirrored.getvalue()))
        assert other["prompt_token_ids"] == first["prompt_token_ids"]
        assert cached(other) <= span_start and encoded(server) == before + 1
        assert f"up to token {span_start}," in server.http.get("/v41/status").json()["recent_requests"][0]["cache"]
        assert position_errors(reply_rows(other), reply_rows(first))[0] > FP16.median
        again = ask(server, chat(as_webp.getvalue()))
        assert cached(again) == len(first["prompt_token_ids"]) - 1 and encoded(server) == before + 1
        np.testing.assert_array_equal(reply_rows(again), reply_rows(first))

        *earlier, result = with_images(FACTS["prompts"]["long"]["messages"])
        ask(server, [*earlier, result | {"content": [*result["content"], "These words will be edited away."]}])

    with serving(*flags, env=without_text) as server:
        restored = ask(server, chat("tall.png"))
        assert (cached(restored), encoded(server)) == (cached(again), 0)
        np.testing.assert_array_equal(reply_rows(restored), reply_rows(first))

        edited = assert_meets_the_goldens(server, "long", rule)
        start, stop = FACTS["prompts"]["long"]["spans"][0]
        assert start < cached(edited) < stop and encoded(server) == 1  # its replay begins inside the span

        (projector,) = seeing_dirs[setup[2]].glob("mmproj*")
        projector.touch()
        assert server.wait_for_exit() == 1
        assert f"The model file {projector} has changed" in server.log.splitlines()[-1]
