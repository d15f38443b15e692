"""The tiny checkpoint through the real server: its golden outputs, and the same bits wherever the experts live."""

import json
import subprocess
import sys

import numpy as np
import pytest
import torch
from tokenizers import Tokenizer
from torch.nn.functional import cross_entropy

from tests.conformance_rule import FP16, FP32, PROMPTS, assert_conforms
from tests.plugin.server import textless
from tests.plugin.server.disturbed import disturbing
from tests.plugin.server.faults import STALLED_LANE_PROMPT
from tests.plugin.server.harness import fault_environment, serving
from tests.plugin.server.logprobs import golden_rows, likeliest, rows_along, uncached
from tests.plugin.server.offloading import DECODE_STEPS, observed_rows, run_offloaded
from v41.checkpoint.files import open_checkpoint
from v41.memory.experts.profile import load_profile
from v41.memory.experts.trace import Round, read_trace

CPU_1, CPU_2, CPU_4 = (("cpu", tp) for tp in (1, 2, 4))
# Device, TP, phase, checkpoint fixture, chunk. The chunks are odd, so they also split the compressor's pairs.
SETUPS = [
    pytest.param(("cpu", 1, 2, "tiny_dir", 77), marks=pytest.mark.xdist_group("conformance-tp1")),
    pytest.param(("cpu", 2, 2, "tiny_layout_b", 201), marks=pytest.mark.xdist_group("conformance-tp2")),
    pytest.param(("cpu", 4, 3, "tiny_dir", 301), marks=pytest.mark.xdist_group("conformance-tp4")),
    pytest.param(("cuda", 1, 2, "tiny_layout_b", 77), marks=pytest.mark.gpu),
    pytest.param(("cuda", 2, 2, "tiny_dir", 201), marks=pytest.mark.gpu),
    pytest.param(("cuda", 4, 3, "tiny_dir", 301), marks=pytest.mark.gpu),
]
# Each golden is met once at least. On several ranks, the long ones have both sharded and unsharded chunks.
GOLDENS_IN_CI = {CPU_1: set(PROMPTS) - {"p333", "p1101"}, CPU_2: {"p1", "p1101"}, CPU_4: {"p333"}}


@pytest.fixture(scope="module", params=SETUPS, ids=lambda setup: "{}-tp{}-phase{}-{}-chunk{}".format(*setup))
def setup(request):
    return request.param


def leave_to_the_soak(request, setups):
    """CI has no time for every check on every number of ranks."""
    if request.getfixturevalue("setup")[:2] in setups and not request.config.getoption("--soak"):
        pytest.skip("slow; pass --soak to run it")


@pytest.fixture(scope="module")
def flags(setup, request):
    device, tp, phase, checkpoint, chunk = setup
    model = request.getfixturevalue(checkpoint)
    return "--model", model, "--device", device, "--tp", tp, "--phase", phase, "--chunk", chunk


@pytest.fixture(scope="module")
def without_text(without_text):
    """The environment also has several ranks shard their whole chunks, and leaves shorter ones unsharded."""
    return without_text | {"VLLM_V41_SHARD_TOKENS": "200"}


@pytest.fixture(scope="module")
def tiny_server(flags, setup, without_text):
    """A server without offload. At TP 1 it loads no test plugin, which shows that the other servers' change no bit."""
    with serving(*flags, "--offload", 0, env=without_text if setup[1] > 1 else {}) as server:
        yield server


@pytest.fixture(scope="module")
def offloaded(flags, setup, without_text, geometry, goldens, tmp_path_factory, request):
    leave_to_the_soak(request, [CPU_2])
    names = ["some"] if setup[:2] == CPU_4 and not request.config.getoption("--soak") else ["some", "most"]
    return run_offloaded(names, flags, without_text, geometry, goldens, tmp_path_factory.mktemp("state"))


@pytest.fixture(scope="module")
def geometry(tiny_dir):
    return open_checkpoint(tiny_dir).geometry


@pytest.fixture(scope="module")
def rule(setup):
    return FP32 if setup[0] == "cpu" else FP16


@pytest.mark.parametrize("name", PROMPTS)
def test_the_goldens_are_met(tiny_server, goldens, rule, name, request):
    leave_to_the_soak(request, [setup for setup, names in GOLDENS_IN_CI.items() if name not in names])
    assert_conforms(goldens[name], *golden_rows(tiny_server, goldens[name]), rule)


def test_decoding_along_a_path_that_is_not_greedy(tiny_server, goldens, rule, request):
    """Also proves `rows_along`'s forcing, which the greedy path needs only at a near-tie."""
    leave_to_the_soak(request, [CPU_2, CPU_4])
    golden = goldens["p7"]
    tokens = golden["tokens"].tolist()
    assert golden["logits"][:-1].argmax(1).tolist() != tokens[1:]
    decoded = rows_along(tiny_server, tokens[:1], [*tokens[1:], int(golden["greedy"][0])], likeliest(golden["logits"]))
    as_continuation = {**golden, "greedy_logits": golden["logits"]}
    assert_conforms(as_continuation, decoded, decoded, rule)


def test_validate_quality_gives_the_goldens_loss_and_fails_disturbed_logits(
    tiny_server, goldens, rule, tiny_dir, tmp_path, request
):
    leave_to_the_soak(request, [CPU_2, CPU_4])
    golden = goldens["chat"]  # the one prompt that is the encoding of a text
    tokens = golden["tokens"].tolist()
    text = tmp_path / "chat.txt"
    tokenizer = Tokenizer.from_file(str(tiny_dir / "tokenizer.json"))
    text.write_text(tokenizer.decode(tokens[1:], skip_special_tokens=False), encoding="utf-8")
    expected = cross_entropy(torch.tensor(golden["logits"][:-1]), torch.tensor(tokens[1:])).item()

    def quality(url):
        arguments = ["validate", "quality", "--url", url, "--text", text, "--expect-loss", expected, "--json"]
        result = subprocess.run([sys.executable, "-m", "v41", *map(str, arguments)], capture_output=True, text=True)
        assert result.stdout, result.stderr
        return result.returncode, json.loads(result.stdout)["checks"]["quality"]

    status, check = quality(tiny_server.url)
    print(expected, check["summary"])
    assert (status, check["summary"]["tokens"]) == (0, len(tokens) - 1)
    assert check["summary"]["mean_loss"] == pytest.approx(expected, abs=1e-3 if rule is FP32 else 0.03)

    with disturbing(tiny_server) as url:
        status, check = quality(url)
    print(check["summary"])
    assert status == 1
    assert "above the expected" in check["failures"][0]


def test_the_skip_shows_in_the_metrics(tiny_server, goldens, geometry):
    prompt = goldens["p333"]["tokens"].tolist()
    before = tiny_server.metric("v41_token_layers_total")
    tiny_server.complete(prompt, max_tokens=3, **uncached())
    prefill = 4 * len(prompt) + 255 + 128 + 1  # four layers in full, then the windows that the last token can see
    assert tiny_server.metric("v41_token_layers_total") - before == prefill + 2 * geometry.layers


def test_offloading_changes_no_bit(tiny_server, offloaded, goldens):
    resident = observed_rows(tiny_server, goldens)
    assert np.isfinite(resident).all()
    assert tiny_server.metrics()["v41_expert_misses_total"] == 0
    for name, run in offloaded.items():
        np.testing.assert_array_equal(run.rows.view(np.uint32), resident.view(np.uint32), err_msg=name)


def test_offloading_shows_in_the_metrics(offloaded, geometry, setup):
    for run in offloaded.values():
        print(run.metrics)
        assert run.first_metrics == dict.fromkeys(run.metrics, 0)
        counts = {name.removeprefix("v41_").removesuffix("_total"): value for name, value in run.metrics.items()}
        picks = DECODE_STEPS * geometry.layers * geometry.experts_per_token
        assert counts["expert_hits"] + counts["expert_misses"] == picks  # once, however many ranks there are
        moved = "expert_misses", "expert_loaded_bytes", "staged_bytes", "lane_replies", "lane_seconds", "engram_reads"
        assert [name for name in moved if not counts[name] > 0] == []
    # On a GPU a model this small may lend every slot to the workspace, and then RAM has a copy of each expert.
    for run in offloaded.values() if setup[0] == "cpu" else [offloaded["most"]]:
        assert run.metrics["v41_expert_write_backs_total"] > 0
        assert run.metrics["v41_expert_written_bytes_total"] > 0


def test_offloading_servers_read_and_leave_their_state(offloaded, geometry):
    starts = {"some": "Starting without a hot-expert profile", "most": "The expert cache starts from the profile"}
    for name, run in offloaded.items():
        assert run.log.count(starts[name]) == 1
        assert run.status == 0, run.log
        assert load_profile(run.profile, geometry.layers, geometry.experts).any()
        rounds = sum(isinstance(event, Round) for event in read_trace(run.trace).events)
        assert rounds == DECODE_STEPS + 1  # one more request follows the metrics


def test_offloading_keeps_the_graphs_on_a_gpu(tiny_server, offloaded, setup):
    for log in (tiny_server.log, *(run.log for run in offloaded.values())):
        assert ("A decode step is one CUDA graph" in log) == (setup[0] == "cuda"), log
        assert ("kernel checks passed" in log) == (setup[0] == "cuda"), log


def test_down_split_by_input_conforms_and_a_stalled_lane_ends_the_server(tiny_dir, goldens, tmp_path):
    """Two things that each need a server of their own share one."""
    env = fault_environment(tmp_path, textless) | {"VLLM_V41_DOWN_ROWS": "0", "VLLM_V41_SHARD_TOKENS": "129"}
    with serving("--model", tiny_dir, "--device", "cpu", "--tp", 4, "--offload", 0.4, env=env) as server:
        assert_conforms(goldens["p130"], *golden_rows(server, goldens["p130"]), FP32)
        assert server.post_completion(STALLED_LANE_PROMPT).status_code == 500
        assert server.wait_for_exit() == 1
        assert server.log.splitlines()[-1].startswith("v41: error: the expert lane did not")
        assert server.leftovers() == []
