"""A relay to a real server that adds noise to the logits behind its prompt log-probabilities."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import torch

from tests.plugin.server.logprobs import prompt_rows

NOISE = 1.0  # the standard deviation, in logits


class _Relay(BaseHTTPRequestHandler):
    def do_GET(self):
        real = self.server.real
        raw = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.path == "/v1/completions":
            kind, content = "application/json", json.dumps(_disturbed_scores(real, json.loads(raw)["prompt"])).encode()
        else:
            answer = real.http.request(
                self.command, self.path, content=raw, headers={"Content-Type": "application/json"}
            )
            kind, content = answer.headers["Content-Type"], answer.content
        self.send_response(200)
        self.send_header("Content-Type", kind)
        self.end_headers()
        self.wfile.write(content)

    do_POST = do_GET

    def log_message(self, *_):
        pass


def _disturbed_scores(server, prompt):
    logits = torch.tensor(prompt_rows(server, prompt)[:-1])
    logprobs = (logits + NOISE * torch.randn(logits.shape, generator=torch.Generator().manual_seed(0))).log_softmax(1)
    rows = [{token: {"logprob": row[token].item()}} for token, row in zip(prompt[1:], logprobs, strict=True)]
    return {"choices": [{"prompt_logprobs": [None, *rows]}]}


@contextmanager
def disturbing(server):
    """Yields the relay's address."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Relay) as relay:
        relay.real = server
        thread = threading.Thread(target=relay.serve_forever, args=(0.01,))
        thread.start()
        try:
            yield f"http://127.0.0.1:{relay.server_port}"
        finally:
            relay.shutdown()
            thread.join()
