"""`v41 serve --dummy`, at the tiny geometry. test_full_size.py starts it at the release's."""

import shutil

from tests.plugin.server.harness import serving
from tests.vision import image_url

PROMPT = list(range(300, 400))


def test_it_serves_from_headers_alone_and_leaves_nothing_behind(synth_dir, tmp_path):
    model, state = shutil.copytree(synth_dir, tmp_path / "model"), tmp_path / "state"
    flags = ["--model", model, "--device", "cpu", "--tp", 2, "--offload", 0.4, "--max-model-len", 1024]
    with serving("--dummy", *flags, "--engram-ram", 0, "--state-dir", state) as server:
        shutil.rmtree(model)
        first = server.complete(PROMPT, max_tokens=8, logprobs=1)
        again = server.post_completion(PROMPT, max_tokens=8, logprobs=1).json()
        metrics, status = server.metrics(), server.http.get("/v41/status").json()
        looking = {"messages": [{"role": "user", "content": [image_url("small.png")]}], "max_tokens": 1}
        assert server.http.post("/v1/chat/completions", json=looking).json()["usage"]["prompt_tokens"] > 200
        assert server.metrics()["v41_images_encoded_total"] == 1
        assert "its text is nonsense" in server.log.partition("v41 is serving")[2]
    assert again["usage"]["prompt_tokens_details"]["cached_tokens"] == len(PROMPT) - 1
    assert again["choices"][0]["logprobs"] == first["logprobs"]
    logprobs = first["logprobs"]
    assert logprobs["token_logprobs"] != [max(row.values()) for row in logprobs["top_logprobs"]]  # or it would loop
    assert status["drafter"]["tokens_per_round"] >= 1
    assert min(metrics["v41_engram_reads_total"], metrics["v41_expert_misses_total"]) > 0
    assert list(state.iterdir()) == []
