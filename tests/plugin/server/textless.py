"""A vLLM plugin that leaves out the text of the tokens in log-probabilities, and changes no number.

Decoding the whole vocabulary at each position of a prompt takes the API server longer than the model takes for it.
"""


def plant():
    from vllm.v1.engine.logprobs import LogprobsProcessor

    LogprobsProcessor._decode_rows = lambda *_: None
