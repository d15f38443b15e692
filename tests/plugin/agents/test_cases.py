"""The small requests in tests/data/cases. Each has its right result, and the model's `script` if that matters."""

import json

import pytest

from tests.data_files import CASES_DIR
from tests.plugin.agents.open_responses import assert_valid_response, response_of


def reply_of(path, response):
    if path == "/v1/responses":
        result = response_of(response)
        assert_valid_response(result)
        thinking, text = (item["content"][0]["text"] for item in result["output"])
        return {"thinking": thinking, "text": text, "calls": []}
    message = response.json()["choices"][0]["message"]
    assert message["reasoning"] == message["reasoning_content"]
    made = [call["function"] for call in message.get("tool_calls", ())]
    made = [[call["name"], json.loads(call["arguments"])] for call in made]
    return {"thinking": message["reasoning"], "text": message["content"] or "", "calls": made}


@pytest.mark.parametrize("file", sorted(CASES_DIR.glob("*.json")), ids=lambda file: file.stem)
def test_a_case(agent_server, model, file):
    case = json.loads(file.read_bytes())
    model.say(case.get("script", "Hm.</think>Fine."))
    response = agent_server.http.post(case["path"], json=case["body"])
    assert response.status_code == (400 if "refusal_has" in case else 200), response.text
    if "refusal_has" in case:
        assert all(words in response.json()["error"]["message"] for words in case["refusal_has"])
    elif "prompt_ends_with" in case:
        assert model.prompt[-len(case["prompt_ends_with"]) :] == case["prompt_ends_with"]
    else:
        assert reply_of(case["path"], response) == case["reply"]
