"""A stream that has to wait, in the queue or for its prompt, shows signs of life that change nothing in the reply."""

import asyncio
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from tests.plugin.agents.apis import Answer, Chat, Messages, Responses
from tests.plugin.agents.in_process import dialect_of
from tests.plugin.agents.scripted_model import calls, invoke
from tests.plugin.server.harness import MODEL, TIMEOUT_SECONDS
from v41.plugin.api.protocol import CallEnd, CallStart, Delta, Progress

CHAT = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 99}
SIGNS = {  # by route: a request, and what marks a heartbeat
    "/v1/completions": ({"prompt": "Hi"}, lambda event: event["choices"][0]["token_ids"] == []),
    "/v1/chat/completions": (CHAT, lambda event: event["choices"][0]["delta"] == {"content": ""}),
    "/v1/messages": (CHAT, lambda event: event.get("delta", {}).get("thinking") == ""),
    "/v1/responses": ({"input": "Hi"}, lambda e: e["type"] == "response.in_progress" and e["sequence_number"] > 1),
}


def test_headers_and_heartbeats_come_before_any_token_and_the_official_clients_take_them(agent_server, claude, model):
    heard = threading.Event()

    def reply_to(prompt):
        heard.wait(TIMEOUT_SECONDS)
        return "Hm.</think>So." + calls(invoke("read", path="a.py"))

    model.answer_with(reply_to)
    with ThreadPoolExecutor() as pool, ExitStack() as streams:
        apis = [kind(agent_server, claude, stream=True).user("Read it.") for kind in (Chat, Messages, Responses)]
        answers = [pool.submit(api.ask) for api in apis]
        try:
            lines = {
                path: streams.enter_context(
                    agent_server.http.stream("POST", path, json={"model": MODEL, "stream": True, **request})
                ).iter_lines()
                for path, (request, _) in SIGNS.items()
            }
            for path, (_, is_heartbeat) in SIGNS.items():
                events = (json.loads(line[6:]) for line in lines[path] if line.startswith("data: "))
                heartbeats = filter(is_heartbeat, events)
                assert next(heartbeats) and next(heartbeats)
            streams.close()
        finally:
            heard.set()
        for answer in answers:
            assert answer.result() == Answer("Hm.", "So.", [("read", {"path": "a.py"})])
            assert answer.result().prompt_tokens > 100


def test_the_comments_of_the_keep_alive_flag_hold_no_heartbeat_back(importable_vllm, monkeypatch):
    from v41.plugin.api import handler

    assert handler.HEARTBEAT_SECONDS < 10
    monkeypatch.setattr(handler, "HEARTBEAT_SECONDS", 0.05)
    flags = SimpleNamespace(sse_keep_alive_interval=0.001)
    dialect, sent = SimpleNamespace(streams=True, flags=flags, heartbeat=lambda: b"beat"), []

    async def send(message):
        sent.append(message.get("body"))

    async def endpoint(request):
        await request.stream(b"")
        async with asyncio.timeout(TIMEOUT_SECONDS):
            while not {b"beat", b": keep-alive\n\n"} <= set(sent):
                await asyncio.sleep(0.01)
        await request.finish(lambda: b"end")

    asyncio.run(handler.RequestHandler(dialect, None, send).run(endpoint))
    assert sent[-1] == b"end"


@pytest.mark.parametrize(("starts_thinking", "kind"), [(True, "thinking"), (False, "text")])
def test_a_block_opened_for_heartbeats_makes_way_for_a_call(importable_vllm, starts_thinking, kind):
    api = dialect_of("messages")
    frames = api.begin(Progress("an-id", [0], "", starts_thinking, 1, {}, None))
    for event in (CallStart("f"), CallEnd("f", "{}")):
        frames += api.heartbeat() + api.add(Delta(0, [event]))
    events = [json.loads(line[6:]) for line in (frames + api.heartbeat()).splitlines() if line.startswith(b"data: ")]
    assert [(e["type"], e.get("index"), e.get("delta", e.get("content_block", {})).get("type")) for e in events] == [
        ("message_start", None, None),
        ("content_block_start", 0, kind),
        ("content_block_delta", 0, f"{kind}_delta"),
        ("ping", None, None),
        *([("content_block_delta", 0, "signature_delta")] if starts_thinking else []),
        ("content_block_stop", 0, None),
        ("content_block_start", 1, "tool_use"),
        ("content_block_delta", 1, "input_json_delta"),
        ("ping", None, None),
        ("content_block_stop", 1, None),
        ("ping", None, None),
    ]
