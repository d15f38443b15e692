"""The tiny checkpoint's golden outputs, through the real server."""

import numpy as np
import pytest

from tests.conformance_rule import FP16, FP32, PROMPTS, assert_conforms, load_goldens
from tests.server.harness import serving
from v41.checkpoint.files import open_checkpoint

WHOLE_VOCABULARY = -1

# Device, TP, phase, checkpoint fixture, chunk. The chunks are odd, so they also split the compressor's pairs.
SETUPS = [
    ("cpu", 1, 2, "tiny_dir", 77),
    ("cpu", 2, 2, "tiny_layout_b", 201),
    ("cpu", 4, 3, "tiny_dir", 301),
    pytest.param(("cuda", 1, 2, "tiny_layout_b", 77), marks=pytest.mark.gpu),
    pytest.param(("cuda", 4, 3, "tiny_dir", 301), marks=pytest.mark.gpu),
]


@pytest.fixture(scope="module", params=SETUPS, ids=lambda setup: "{}-tp{}-phase{}-{}-chunk{}".format(*setup))
def setup(request):
    return request.param


@pytest.fixture(scope="module")
def tiny_server(setup, request):
    device, tp, phase, checkpoint, chunk = setup
    model = request.getfixturevalue(checkpoint)
    with serving("--model", model, "--device", device, "--tp", tp, "--phase", phase, "--chunk", chunk) as server:
        yield server


@pytest.fixture(scope="module")
def goldens(tiny_dir):
    return load_goldens(tiny_dir)


@pytest.fixture(scope="module")
def rule(setup):
    return FP32 if setup[0] == "cpu" else FP16


def generate(server, prompt, count, **fields):
    """The reply's tokens, the whole row of log-probabilities behind each, and the choice itself."""
    fields |= {"max_tokens": count, "logprobs": WHOLE_VOCABULARY, "return_tokens_as_token_ids": True}
    choice = server.complete(prompt, **fields)
    rows = [[row[f"token_id:{token}"] for token in range(len(row))] for row in choice["logprobs"]["top_logprobs"]]
    return choice["token_ids"], rows, choice


def prompt_rows(server, prompt):
    """A row for each position of the prompt, from a prefill that skips nothing."""
    _, last, choice = generate(server, prompt, 1, prompt_logprobs=WHOLE_VOCABULARY)
    scored = [[row[str(token)]["logprob"] for token in range(len(row))] for row in choice["prompt_logprobs"][1:]]
    return np.array(scored + last, dtype=np.float32)


def rows_along(server, prompt, path):
    """Row j follows `prompt + path[:j]`. Row 0 comes from a prefill with the skip, and each other from a decode step.

    Where greedy decoding leaves the path, a new request starts two tokens before the first missing row. Its first
    token is a prefill's and serves only to rejoin the path, by force if it has to.
    """
    rows = []
    while len(rows) < len(path):
        known = len(rows)
        anchor = max(known - 1, 0)
        history, ahead = prompt + path[:anchor], path[anchor:]
        tokens, new, _ = generate(server, history, len(ahead))
        if known and tokens[0] != ahead[0]:
            tokens, new, _ = generate(server, history, 2, allowed_token_ids=ahead[:1])
        rows += [row for j, row in enumerate(new) if anchor + j >= known and tokens[:j] == ahead[:j]]
    return np.array(rows, dtype=np.float32)


@pytest.mark.parametrize("name", PROMPTS)
def test_the_goldens_are_met(tiny_server, goldens, rule, name):
    golden = goldens[name]
    prompt = golden["tokens"].tolist()
    prompt_logits = prompt_rows(tiny_server, prompt)[-len(golden["logits"]) :]
    assert_conforms(golden, prompt_logits, rows_along(tiny_server, prompt, golden["greedy"].tolist()), rule)


def test_decoding_along_a_path_that_is_not_greedy(tiny_server, goldens, rule):
    """Also proves `rows_along`'s forcing, which FP32 never needs on the greedy path."""
    golden = goldens["p7"]
    tokens = golden["tokens"].tolist()
    assert golden["logits"][:-1].argmax(1).tolist() != tokens[1:]
    decoded = rows_along(tiny_server, tokens[:1], [*tokens[1:], int(golden["greedy"][0])])
    as_continuation = {**golden, "greedy_logits": golden["logits"]}
    assert_conforms(as_continuation, decoded, decoded, rule)


def test_the_skip_shows_in_the_metrics(tiny_server, goldens, tiny_dir):
    prompt = goldens["p1101"]["tokens"].tolist()
    before = tiny_server.metric("v41_token_layers_total")
    tiny_server.complete(prompt, max_tokens=3)
    layers = open_checkpoint(tiny_dir).geometry.layers
    prefill = 4 * len(prompt) + 255 + 128 + 1  # four layers in full, then the windows that the last token can see
    assert tiny_server.metric("v41_token_layers_total") - before == prefill + 2 * layers
