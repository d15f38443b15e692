"""The test's side of a scripted server: what the model says, and what it was asked."""

import json
import socketserver
import threading
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import pairwise
from unittest import mock

from tokenizers import Tokenizer

from tests.checkpoint.release import tokenizer_keys
from tests.data_files import official_tokenizer_file
from v41.checkpoint.synth import TINY, assembly
from v41.checkpoint.vocabulary import Vocabulary

EOS = 1
UNSCRIPTED = "</think>This request was not in the script."


@dataclass(frozen=True)
class Fault:
    """As a step of a reply, fails the request in the engine."""

    message: str


def invoke(tool, /, **arguments):
    parameters = "\n".join(
        f'<｜DSML｜ parameter name="{name}" string="{json.dumps(isinstance(value, str))}">'
        f"{value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)}</｜DSML｜ parameter>"
        for name, value in arguments.items()
    )
    return f'<｜DSML｜ invoke name="{tool}">\n{parameters}\n</｜DSML｜ invoke>'


def calls(*invokes):
    return "\n".join(["\n\n<｜DSML｜ calls>", *invokes, "</｜DSML｜ calls>"])


def real_tokenizer():
    return Tokenizer.from_file(str(official_tokenizer_file()))


def write_checkpoint_with_real_tokenizer(folder):
    keys = tokenizer_keys()
    lists = (tuple(keys[f"tokenizer.ggml.{name}"]) for name in ("tokens", "token_type", "merges"))
    vocabulary = Vocabulary(*lists, bos_token_id=0, eos_token_id=EOS)
    with mock.patch.object(assembly, "make_vocabulary", return_value=vocabulary):
        return assembly.write_checkpoint(folder, replace(TINY, vocab_size=len(vocabulary.tokens))).parent


@dataclass
class Turn:
    prompt: list[int]
    text: str  # of the prompt
    thinking_budget: int | None
    repetition_penalty: float
    images: list[list]  # each one's start, stop and key, and whether its patches came along
    reply: list[int]


class ScriptedModel:
    def __init__(self, tokenizer):
        self.tokenizer = tokenizer
        self.say()

    def say(self, *replies):
        """The next requests get these. A reply is text, or a list of texts, seconds to wait and faults."""
        remaining = iter(replies)
        self.answer_with(lambda prompt: next(remaining, UNSCRIPTED))

    def answer_with(self, reply_to):
        self.turns = []
        self._reply_to = reply_to

    @property
    def prompt(self):
        return self.turns[-1].text

    def steps_for(self, prompt, *sampling):
        text = self.tokenizer.decode(prompt, skip_special_tokens=False)
        reply, steps = self._reply_to(text), []
        for part in [reply] if isinstance(reply, str) else reply:
            if isinstance(part, str):
                steps += self.tokenizer.encode(part).ids
            else:
                steps.append(part.message if isinstance(part, Fault) else part)
        steps.append(EOS)
        self.turns.append(Turn(prompt, text, *sampling, [step for step in steps if isinstance(step, int)]))
        return steps

    @contextmanager
    def listening(self, socket_path):
        model = self

        class Handler(socketserver.StreamRequestHandler):
            def handle(self):
                self.wfile.write(json.dumps(model.steps_for(*json.loads(self.rfile.readline()))).encode() + b"\n")

        with socketserver.UnixStreamServer(str(socket_path), Handler) as listener:
            threading.Thread(target=listener.serve_forever, daemon=True).start()
            try:
                yield
            finally:
                listener.shutdown()

    def assert_each_continues_the_last(self, turns=None, replies_too=True):
        """As the prefix cache needs. Without tools the encoder drops past thinking, and so a prompt's last token."""
        turns = self.turns if turns is None else turns
        assert len(turns) > 1
        for earlier, later in pairwise(turns):
            known = earlier.prompt + earlier.reply if replies_too else earlier.prompt[:-1]
            spelled = self.tokenizer.decode(known, skip_special_tokens=False)
            assert later.text[: len(spelled)] == spelled  # first as text, for a readable difference
            assert later.prompt[: len(known)] == known
