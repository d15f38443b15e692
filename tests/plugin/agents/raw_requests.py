"""Plain HTTP requests on each route, and the form of their refusals."""

import json

from tests.plugin.server.harness import MODEL

COMPLETIONS, CHAT, MESSAGES, RESPONSES = ROUTES = [
    f"/v1/{name}" for name in ("completions", "chat/completions", "messages", "responses")
]
COUNT = "/v1/messages/count_tokens"


def request(path, content="Hi", **fields):
    if path == COMPLETIONS:
        return {"model": MODEL, "prompt": content} | fields
    messages = [{"role": "user", "content": content}]
    own = {"input": messages} if path == RESPONSES else {"messages": messages, "max_tokens": 9}
    return {"model": MODEL} | own | fields


def post(server, path, body):
    content = json.dumps(body) if isinstance(body, dict) else body
    return server.http.post(path, content=content, headers={"content-type": "application/json"})


def refusal(response, status=400):
    assert response.status_code == status, response.text
    body = response.json()
    if response.url.path.startswith(MESSAGES):
        kinds = {
            400: "invalid_request_error",
            404: "not_found_error",
            413: "request_too_large",
            429: "rate_limit_error",
        }
        assert (body["type"], body["error"]["type"], len(body["error"])) == ("error", kinds[status], 2)
    else:
        assert set(body["error"]) == {"message", "type", "param", "code"}
    return body["error"]["message"]
