"""An OpenAI-compatible server on loopback that does every task right, until it is told to get one wrong."""

import base64
import json
import re
import threading
import time
import zlib
from collections import Counter
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from os.path import commonprefix

MODEL = "mock-model"
BOS = "<｜begin▁of▁sentence｜>"
EXTRAS = {"chat_template_kwargs", "ignore_eos", "return_token_ids", "return_tokens_as_token_ids"}
_SEEN = "An image of "
CALLS = {
    "Lisbon": [("get_weather", {"city": "Lisbon, Portugal"})],
    "parcel": [("get_pickup_code", {"parcel": 5172})],
    "What time": [("get_time", {})],
    "timer": [("set_timer", {"unit": "minutes", "amount": 25})],
    "lamp": [("set_lamp", {"on": True, "brightness": 0.75})],
    "add 4817": [("add_numbers", {"numbers": [4817, -356, 90210]})],
    "contact": [("add_contact", {"name": "Harbor Bakery", "address": {"city": "Dresden", "postcode": "01067"}})],
    "hello.py": [("write_file", {"path": "hello.py", "content": 'if 1 < 2:\n    print("a & b")\n'})],
    "note.txt": [("write_file", {"path": "note.txt", "content": "你好，世界"})],
    "Oslo": [("get_weather", {"city": "Cairo"}), ("get_weather", {"city": "Oslo"})],
}


class Clock:
    """A clock that only the mock's delays advance. Each delay waits until the client has read the time before it."""

    def __init__(self):
        self._now = 0.0
        self._reads = threading.Semaphore(0)

    def __call__(self):
        now = self._now
        self._reads.release()
        return now

    def start_request(self):
        while self._reads.acquire(blocking=False):
            pass

    def sleep(self, seconds, after_output):
        assert not after_output or self._reads.acquire(timeout=60)
        self._now += seconds


class Refusal(Exception):
    pass


def tokenize(messages):
    text = " ".join(f"{message['role']} : {message['content']}" for message in messages)
    return re.findall(r"\w{1,5}|[^\w\s]", text)


def encode(text, specials=False):
    """A token for each character, but one for BOS."""
    return [0] * specials + list(map(ord, text.replace(BOS, "\0")))


def loss_of(before, token):
    """A made-up loss from 0 to 2. It depends on the token before, so text that is cut elsewhere has another mean."""
    return zlib.crc32(f"{before} {token}".encode()) / 2**31


@dataclass
class Mock:
    context: int | None = 4096
    key: str | None = None
    lacks: set = field(default_factory=set)
    """What the server lacks: routes, request fields, "usage", "cached_tokens", "cache" and "drafter"."""
    faults: set = field(default_factory=set)
    says: str | None = None
    calls: dict = field(default_factory=CALLS.copy)
    clock: Clock | None = None
    on_chat: object = None
    description: dict = field(
        default_factory=lambda: {"weights": "Mock-Q2", "hardware": "2 mock cards", "full_size": True}
    )
    read_image: object = len
    modalities: list | None = None
    turnstile: AbstractContextManager = field(default_factory=nullcontext)
    """A lock here makes the server take one chat at a time."""
    start_seconds: float = 0.25
    token_seconds: float = 0.001
    round_seconds: tuple = (0.05, 0.02)
    round_misses: tuple = (7, 1)
    """`round_seconds` and `round_misses` each hold a value for fresh text, then one for repeated text."""
    round_tokens: int = 3
    rounds_an_event: int = 1
    logprob: object = lambda position, before, token: -loss_of(before, token)

    def __post_init__(self):
        self.url = None
        self.chats = []
        self.scored = []
        self.headers = []
        self.counters = Counter()
        self._read = []
        self._lock = threading.Lock()

    def metrics(self):
        names = ["vllm:generation_tokens", "vllm:prefix_cache_hits", "v41_expert_misses"]
        if "drafter" not in self.lacks:
            names += ["vllm:spec_decode_num_drafts", "vllm:spec_decode_num_accepted_tokens"]
        return "".join(f'# TYPE {name}_total counter\n{name}_total{{e="0"}} {self.counters[name]}\n' for name in names)

    def score(self, body):
        prompt = body["prompt"]
        self.scored.append(prompt)
        if self.context and len(prompt) + body["max_tokens"] > self.context:
            raise Refusal(400, "too long")
        if "prompt_logprobs" in self.lacks:
            return {"text": ""}
        rows = [
            {
                prompt[at] + ("scores other tokens" in self.faults): {
                    "logprob": self.logprob(at, *prompt[at - 1 : at + 1])
                }
            }
            for at in range(1, len(prompt))
        ]
        return {"prompt_logprobs": [None, *(rows[-200:] if "truncates" in self.faults else rows)]}

    def chat(self, body):
        """The rounds of a reply, each with its delay, and its finish reason and usage."""
        self.chats.append(body)
        if self.on_chat:
            self.on_chat(body)
        if refused := self.lacks & body.keys():
            raise Refusal(400, f"unknown fields {refused}")
        if isinstance(parts := body["messages"][-1]["content"], list):
            url = parts[0]["image_url"]["url"]
            body["messages"][-1]["content"] = f"{_SEEN}{self.read_image(base64.b64decode(url.partition(',')[2]))}"
        if not isinstance(body["messages"][-1]["content"], str):
            if "accepts anything" not in self.faults:
                raise Refusal(400, "not text")
            body["messages"][-1]["content"] = ""
        prompt = tokenize(body["messages"])
        limit = body.get("max_tokens", 20)
        if self.context and len(prompt) + limit > self.context:
            raise Refusal(400, "too long")
        if "truncates" in self.faults:
            prompt = prompt[-200:]
        with self._lock:
            repeated = prompt in self._read
            shared = max((len(commonprefix([prompt, earlier])) for earlier in self._read), default=0)  # noqa: RUF071
            if not repeated:
                self._read.append(prompt)
        cached = 0 if "cache" in self.lacks else max(0, min(shared, len(prompt) - 1))

        pieces, finish = self._pieces(body, prompt, repeated, limit + ("overruns" in self.faults))
        later = [pieces[at : at + self.round_tokens] for at in range(1, len(pieces), self.round_tokens)]
        rounds = [(self.start_seconds + self.token_seconds * (len(prompt) - cached), pieces[:1])]
        for at in range(0, len(later), self.rounds_an_event):
            merged = later[at : at + self.rounds_an_event]
            rounds.append((self.round_seconds[repeated] * len(merged), [piece for each in merged for piece in each]))
        if "buffers" in self.faults:
            rounds = [(1.0, pieces)]
        self.counters["vllm:generation_tokens"] += len(pieces) + 5 * ("other traffic" in self.faults)
        self.counters["vllm:prefix_cache_hits"] += cached
        self.counters["vllm:spec_decode_num_drafts"] += sum(len(each) > 1 for each in later)
        self.counters["vllm:spec_decode_num_accepted_tokens"] += sum(len(each) - 1 for each in later)
        self.counters["v41_expert_misses"] += self.round_misses[repeated] * len(later)

        usage = {"prompt_tokens": len(prompt), "completion_tokens": len(pieces)}
        if "counts nothing" in self.faults:
            usage = {"prompt_tokens": -1, "completion_tokens": 0}
        if "cached_tokens" not in self.lacks:
            usage["prompt_tokens_details"] = {"cached_tokens": len(prompt) + 9 if "boasts" in self.faults else cached}
        return rounds, finish, None if "usage" in self.lacks else usage

    def _pieces(self, body, prompt, repeated, limit):
        """A (delta, logprobs entry) for each token."""
        last = body["messages"][-1]
        calls = next((calls for cue, calls in self.calls.items() if cue in last["content"]), None)
        if body.get("tools") and calls and last["role"] == "user" and "calls as text" not in self.faults:
            deltas, finish = list(self._call_deltas(calls)), "stop" if "wrong finish" in self.faults else "tool_calls"
        else:
            words = self._words(body, last, prompt, repeated)
            deltas, finish = [{"content": word} for word in words], "stop"
            if body.get("chat_template_kwargs", {}).get("thinking"):
                deltas = [{"reasoning": "Let me "}, {"reasoning_content": "think."}, *deltas]
        noise = float("nan") if "NaN" in self.faults else 0.01 * repeated
        entries = [
            {"token": str(delta), "logprob": -1 - noise, "top_logprobs": self._rivals(delta, noise)} for delta in deltas
        ]
        return list(zip(deltas, entries, strict=True))[:limit], finish if len(deltas) <= limit else "length"

    def _rivals(self, delta, noise):
        tie = {"a3 ": "b3 ", "b3 ": "a3 "}.get(delta.get("content"), "z")
        listed = {str(delta): -1 - noise, str({"content": tie}): -1.02, "rare": -6.0}
        if "nulls" in self.faults:
            listed["impossible"] = None
        return [{"token": token, "logprob": logprob} for token, logprob in listed.items()]

    def _call_deltas(self, calls):
        for index, (name, arguments) in enumerate(calls):
            text = arguments if isinstance(arguments, str) else json.dumps(arguments)
            call_id = "call" if "one id" in self.faults else f"call-{index}"
            if "nulls" in self.faults:
                yield {"tool_calls": [{"index": index, "id": call_id, "function": None}]}
            yield {"tool_calls": [{"index": index, "id": call_id, "function": {"name": name, "arguments": text[:1]}}]}
            yield {"tool_calls": [{"index": index, "function": {"arguments": text[1:]}}]}

    def _words(self, body, last, prompt, repeated):
        text = last["content"]
        if self.says is not None:
            return [self.says] * (300 if body.get("ignore_eos") else 1)
        if text.startswith(_SEEN):
            return [text]
        if last["role"] == "tool":
            return ["It is lost." if "drops results" in self.faults else f"Here: {text}"]
        if asked := re.search(r"What is the secret number of the (\w+)", text):
            seen = text[len(text) // 3 :] if "forgets the start" in self.faults else text
            facts = dict(re.findall(r"of the (\w+) is (\d+)", seen))
            return [" ".join(facts.values()) if "lists all" in self.faults else facts.get(asked[1], "I cannot tell")]
        if body.get("response_format"):
            return ["{" if "bad JSON" in self.faults else "{}"]
        if body.get("stop"):
            return ["the end" if "ignores stop" in self.faults else "th"]
        flip_at = {"near-tie": 3, "wrong state": 5}
        flip = min((at for fault, at in flip_at.items() if fault in self.faults and repeated), default=1000)
        return [f"{'b' if at >= flip else 'a'}{at} " for at in range(3 if "ends early" in self.faults else 300)]


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        mock = self.server.mock
        mock.headers.append(self.headers)
        try:
            raw = self.rfile.read(length := int(self.headers.get("Content-Length", 0)))
            if len(raw) < length:  # the client hung up
                return
            if mock.key and self.headers["Authorization"] != f"Bearer {mock.key}":
                raise Refusal(401, f"bad key: {self.headers['Authorization']}")
            if "loading" in mock.faults:
                raise Refusal(503, "still loading")
            if self.path in mock.lacks or self.path.startswith("/no-texts"):
                raise Refusal(404, "no such route")
            if self.path == "/v1/models":
                self._send(
                    200, {"data": [{"id": MODEL, "max_model_len": mock.context, "input_modalities": mock.modalities}]}
                )
            elif self.path == "/tokenize" and "prompt" in (body := json.loads(raw)):
                text = body["prompt"].replace(BOS, "<s>") if "BOS" in mock.lacks else body["prompt"]
                if len(text.encode()) > 2**17:
                    raise Refusal(400, "too long")
                self._send(200, {"tokens": encode(text, body.get("add_special_tokens", True))})
            elif self.path == "/tokenize":
                self._send(200, {"count": len(tokenize(json.loads(raw)["messages"]))})
            elif self.path == "/v1/completions":
                self._send(200, {"choices": [mock.score(json.loads(raw))]})
            elif self.path == "/v41/status":
                self._send(200, {"server": mock.description})
            elif self.path == "/metrics":
                self._send(200, mock.metrics())
            else:
                with mock.turnstile:
                    self._chat(mock, json.loads(raw))
        except Refusal as refusal:
            status, words = refusal.args
            if "refuses in the stream" in mock.faults and b'"stream": true' in raw:
                self._send(200, "", "text/event-stream")
                self._event({"error": {"message": words, "code": status}})
            else:
                self._send(status, {"error": {"message": words, "code": "a word, as OpenAI's is"}})

    do_POST = do_GET

    def _chat(self, mock, body):
        rounds, finish, usage = mock.chat(body)
        scored = body.get("logprobs")
        if not body["stream"] or "never streams" in mock.faults:
            choice = _choice([piece for _, pieces in rounds for piece in pieces], scored, "message")
            self._send(200, {"choices": [choice | {"finish_reason": finish}], "usage": usage})
            return
        if mock.clock:
            mock.clock.start_request()
        self._send(200, ": a comment\n\n", "text/event-stream")
        self._event({"choices": [{"delta": {"role": "assistant", "content": ""}}]})
        self._event(_HEARTBEAT)
        for _ in range(100 * ("only beats" in mock.faults)):
            time.sleep(0.1)
            self._event(_HEARTBEAT)
        for number, (seconds, pieces) in enumerate(rounds):
            if mock.clock:
                mock.clock.sleep(seconds, after_output=number > 0)
            ids = {"token_ids": [0] * len(pieces)} if body.get("return_token_ids") else {}
            self._event({"choices": [_choice(pieces, scored, "delta") | ids]})
            if number == 1 and (broken := mock.faults & _BREAKS.keys()):
                self.wfile.write(_BREAKS[broken.pop()])
                return
        if mock.clock:
            mock.clock.sleep(9.0, after_output=True)  # which no figure may include
        self._event({"choices": [{"delta": {}, "finish_reason": finish}]})
        self._event({"choices": [], "usage": usage})
        self.wfile.write(b"data: [DONE]\n\n")

    def _send(self, status, content, kind="application/json"):
        self.send_response(status)
        self.send_header("Content-Type", kind)
        if status == 307:
            self.send_header("Location", self.path)
        self.end_headers()
        self.wfile.write((content if isinstance(content, str) else json.dumps(content)).encode())

    def _event(self, event):
        self.wfile.write(f"data: {json.dumps(event)}\n\n".encode())

    def handle(self):
        with suppress(ConnectionError):
            super().handle()

    def log_message(self, *_):
        pass


_HEARTBEAT = {"choices": [{"index": 0, "delta": {}, "finish_reason": None}]}
_BREAKS = {
    "cuts streams": b"",
    "error events": b'data: {"error": {"message": "the engine died"}}\n\n',
    "garbage events": b'data: {"choices": 7}\n\n',
    "half events": b'data: {"choices": [\n\n',
    "numbers for text": b'data: {"choices": [{"delta": {"content": 7}}]}\n\n',
    "words for counts": b'data: {"choices": [], "usage": {"completion_tokens": "many"}}\n\n',
    "aborts": b'data: {"choices": [{"delta": {}, "finish_reason": "abort"}]}\n\n',
}


def _choice(pieces, scored, name):
    merged = {}
    for delta, _ in pieces:
        for key, value in delta.items():
            merged[key] = merged[key] + value if key in merged else value
    return {name: merged, "logprobs": {"content": [entry for _, entry in pieces]} if scored else None}


class _Listener(ThreadingHTTPServer):
    request_queue_size = 128


@contextmanager
def serving(mock):
    with _Listener(("127.0.0.1", 0), _Handler) as listener:
        listener.mock = mock
        mock.url = f"http://127.0.0.1:{listener.server_port}"
        thread = threading.Thread(target=listener.serve_forever, args=(0.01,))
        thread.start()
        try:
            yield mock
        finally:
            listener.shutdown()
            thread.join()
