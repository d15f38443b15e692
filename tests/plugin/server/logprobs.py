"""Whole rows of log-probabilities from a server."""

from uuid import uuid4

import numpy as np

WHOLE_VOCABULARY = -1


def generate(server, prompt, count, **fields):
    """The reply's tokens, the whole row of log-probabilities behind each, and the choice itself."""
    fields |= {"max_tokens": count, "logprobs": WHOLE_VOCABULARY, "return_tokens_as_token_ids": True}
    choice = server.complete(prompt, **fields)
    rows = [[row[f"token_id:{token}"] for token in range(len(row))] for row in choice["logprobs"]["top_logprobs"]]
    return choice["token_ids"], rows, choice


def uncached():
    """The field that keeps a request from resuming an earlier one."""
    return {"cache_salt": uuid4().hex}


def prompt_rows(server, prompt):
    """A row for each position of the prompt, from a prefill that skips nothing."""
    _, last, choice = generate(server, prompt, 1, prompt_logprobs=WHOLE_VOCABULARY)
    scored = [[row[str(token)]["logprob"] for token in range(len(row))] for row in choice["prompt_logprobs"][1:]]
    return np.array(scored + last, dtype=np.float32)


def rows_along(server, prompt, path, rivals=()):
    """Row j follows `prompt + path[:j]`. Row 0 follows a prefill with the skip, and each other is a decode step's.

    Where greedy decoding leaves the path, a new request starts two tokens before the first missing row. Its first
    token is a prefill's and serves only to rejoin the path, by force if it has to. `rivals` are the tokens by which it
    is likely to leave: a request stops at those, since no later row would be of use.
    """
    rows = []
    while len(rows) < len(path):
        known = len(rows)
        anchor = max(known - 1, 0)
        history, ahead = prompt + path[:anchor], path[anchor:]
        stops = sorted(set(rivals) - set(ahead))
        tokens, new, _ = generate(server, history, len(ahead), stop_token_ids=stops, **uncached())
        if known and tokens[0] != ahead[0]:
            tokens, new, _ = generate(server, history, 2, allowed_token_ids=ahead[:1], **uncached())
        rows += [row for j, row in enumerate(new) if anchor + j >= known and tokens[:j] == ahead[:j]]
    return np.array(rows, dtype=np.float32)


def golden_rows(server, golden):
    """The rows that `assert_conforms` compares with `golden`."""
    prompt, path = golden["tokens"].tolist(), golden["greedy"].tolist()
    rivals = likeliest(golden["greedy_logits"])
    return prompt_rows(server, prompt)[-len(golden["logits"]) :], rows_along(server, prompt, path, rivals)


def likeliest(logits):
    """The two best tokens of each row."""
    return logits.argsort(1)[:, -2:].flatten().tolist()
