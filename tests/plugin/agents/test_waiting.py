"""A stream that has to wait, in the queue or for its prompt, shows signs of life that change nothing in the reply."""

import asyncio
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from tests.plugin.agents.apis import Answer, Chat, Messages, Responses
from tests.plugin.agents.scripted_model import calls, invoke
from tests.plugin.server.harness import MODEL, TIMEOUT_SECONDS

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


def test_the_comments_of_vllms_own_keep_alive_hold_no_heartbeat_back(vllm_tokenizer, monkeypatch):
    from v41.plugin.api import handler
    from v41.plugin.api.dialects import completions

    clock, sent = SimpleNamespace(seconds=0.0), []
    monkeypatch.setattr(handler, "HEARTBEAT_SECONDS", 0.01)
    monkeypatch.setattr(handler, "time", SimpleNamespace(monotonic=lambda: clock.seconds))

    async def receive():
        return {"type": "http.request", "body": b"{}"}

    async def send(message):
        sent.append(message.get("body", b""))

    async def route(scope, receive, send):
        await send({"type": "http.response.start", "status": 200, "headers": [(b"content-type", b"text/event-stream")]})
        handler.report_admission(is_thinking=False)
        for _ in range(20):
            clock.seconds += 0.004
            await send({"type": "http.response.body", "body": b": keep-alive\n\n", "more_body": True})
            await asyncio.sleep(0.004)

    scope = {"type": "http", "headers": [], "state": {"request_metadata": SimpleNamespace(request_id="an-id")}}
    asyncio.run(handler.RequestHandler(completions.ChatCompletions(MODEL, 1), scope, receive, send).run(bool, route))
    assert any(b"an-id" in body for body in sent)


def events_of(api, *steps):
    """What a dialect sends for vLLM's events, with a heartbeat at each None."""
    frames = (
        api.heartbeat("an-id") if step is None else api.pass_on(f"data: {json.dumps(step)}\n\n") for step in steps
    )
    events = [json.loads(line[6:]) for line in "".join(frames).splitlines() if line.startswith("data: ")]
    return [(e["type"], e.get("index"), e.get("delta", e.get("content_block", {})).get("type")) for e in events]


@pytest.mark.parametrize(("is_thinking", "kind"), [(True, "thinking"), (False, "text")])
def test_a_block_opened_for_heartbeats_makes_way_for_a_call(vllm_tokenizer, is_thinking, kind):
    from v41.plugin.api import handler
    from v41.plugin.api.dialects import messages

    api = messages.Messages(MODEL, 1)
    api.is_thinking = is_thinking
    call = {"type": "content_block_start", "index": 0, "content_block": {"type": "tool_use"}}
    stop = {"type": "content_block_stop", "index": 0}
    assert events_of(api, None, {"type": "message_start"}, call, None, stop, None) == [
        ("message_start", None, None),
        ("content_block_start", 0, kind),
        ("content_block_delta", 0, f"{kind}_delta"),
        ("ping", None, None),
        *([("content_block_delta", 0, "signature_delta")] if is_thinking else []),
        ("content_block_stop", 0, None),
        ("content_block_start", 1, "tool_use"),
        ("content_block_delta", 1, "input_json_delta"),
        ("ping", None, None),
        ("content_block_stop", 1, None),
        ("ping", None, None),
    ]
    assert handler.HEARTBEAT_SECONDS < 10
