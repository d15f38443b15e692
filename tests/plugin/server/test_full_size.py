"""The whole server at the release's size, where tiny models hide faults. A start takes minutes, and every card."""

import random
import re
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager

import pytest

from tests.checkpoint.release import write_release, write_release_drafter
from tests.plugin.server.harness import READY, launched, wait_until
from tests.vision import image_url
from v41.checks.validate.images import draw_number
from v41.engine.plan.allowances import MARGIN_BYTES, SCRATCH_BYTES
from v41.settings.gpus import find_gpus, free_bytes
from v41.settings.machine import GIB, MIB

pytestmark = [pytest.mark.gpu, pytest.mark.soak]

TAKE_MEMORY = """
import sys
from v41.ops.toolchain.libcuda import call, driver, use_card
use_card(0)
call(driver.cuMemAlloc, int(sys.argv[1]))
print(flush=True)
sys.stdin.read()
"""
LARGEST_CARD_BYTES = 80 * GIB
LONG_PROMPT_TOKENS = 131_072
SHARDED_PROMPT_TOKENS = 4501  # four ranks cannot share these evenly
REPLY_TOKENS = {1: 64, 4: 12}  # by ranks. Four that share a card take a second for each round


@pytest.fixture(scope="module")
def sparse_release(tmp_path_factory):
    """The release's headers and sizes. Every weight reads as zero."""
    folder = tmp_path_factory.mktemp("sparse-release")
    write_release(folder, "B")
    write_release_drafter(folder)
    return folder


@contextmanager
def another_program_on_the_card(nbytes=600 * MIB):
    streams = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", TAKE_MEMORY, str(nbytes)], **streams) as program:
        assert program.stdout.readline()
        yield


@pytest.fixture(scope="module", autouse=True)
def card_too_small_for_the_model():
    """On a card that holds the whole model, no start would depend on what is free."""
    excess = free_bytes(find_gpus().uuids[:1])[0] - LARGEST_CARD_BYTES
    with another_program_on_the_card(excess) if excess > 0 else ExitStack():
        yield


@contextmanager
def started(*flags, ranks, after_planning=ExitStack):
    """A ready server, checked to be on its fast path and to have the planned margin of memory free."""
    began = time.monotonic()
    with launched("--phase", 3, "--tp", ranks, *flags) as server:
        wait_until(lambda: server.processes() is None or "Memory plan" in server.log)
        if server.processes() is None and re.search("A card needs|The host needs", server.log):
            pytest.skip(f"the release does not fit this machine at TP {ranks}")
        with after_planning():
            server.wait_for_log(READY)
            print(f"{server.log}\nReady after {time.monotonic() - began:.0f} s")
            assert "Backend: cuda" in server.log
            assert "A decode step is one CUDA graph" in server.log
            assert ("Decode's collectives use peer memory" in server.log) == (ranks > 1)
            left_free = int(re.search(r"(\d+) MiB (free after the warm-up|of a card are free)", server.log)[1]) * MIB
            assert "regex" not in server.log
            yield server
            # A start takes minutes, so this comes last, where a miss hides no other result.
            assert left_free >= MARGIN_BYTES + SCRATCH_BYTES  # the scratch is not in use between requests


def read_and_follow_up(server, length, reply_tokens):
    prompt = random.Random(length).choices(range(1000, 100_000), k=length)
    reply = server.complete(prompt, max_tokens=reply_tokens, logprobs=1)
    follow_up = server.post_completion([*prompt, *reply["token_ids"], *prompt[:64]], max_tokens=4).json()
    print(*server.log.splitlines()[-4:], sep="\n")
    assert server.http.get("/v41/status").json()["drafter"], "the plan has left out the drafter"
    assert len(reply["token_ids"]) == reply_tokens
    assert follow_up["usage"]["prompt_tokens_details"]["cached_tokens"] >= length
    assert follow_up["usage"]["completion_tokens"] == 4
    return reply


def show_a_screenshot(server):
    screenshot = [{"role": "user", "content": [image_url(draw_number(1234, 1920, 1080))]}]
    seen = server.http.post("/v1/chat/completions", json={"messages": screenshot, "max_tokens": 4})
    print(*server.log.splitlines()[-2:], sep="\n")
    assert seen.json()["usage"]["prompt_tokens"] > 968 and server.metrics()["v41_images_encoded_total"] == 1


@pytest.mark.parametrize(("ranks", "length"), [(4, SHARDED_PROMPT_TOKENS), (1, LONG_PROMPT_TOKENS)])
def test_the_dummy_starts_reads_and_answers_from_the_cache(ranks, length):
    with started("--dummy", ranks=ranks) as server:
        reply = read_and_follow_up(server, length, REPLY_TOKENS[ranks])["token_ids"]
        *_, in_ram = 0, *map(int, re.findall(r"(\d+)% of the Engram table in RAM", server.log))
        assert server.metrics()["v41_engram_reads_total"] >= 8 * length * (100 - in_ram) / 100
        show_a_screenshot(server)
        # Drafts from the context would make a reply that loops faster than real text.
        phrases = [tuple(reply[start : start + 4]) for start in range(len(reply) - 3)]
        assert len(set(phrases)) > 0.9 * len(phrases)


@pytest.mark.parametrize("ranks", [4, 1])
def test_the_releases_files_load_though_memory_was_taken_after_planning(sparse_release, ranks):
    with started("--model", sparse_release, ranks=ranks, after_planning=another_program_on_the_card) as server:
        planned, held = map(float, re.findall(r"([\d.]+)% of the routed experts resident", server.log)[:2])
        assert held < planned - 0.5  # with no memory taken, they differ by less
        read_and_follow_up(server, 512, REPLY_TOKENS[ranks])
