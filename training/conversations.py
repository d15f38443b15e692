"""Whole conversations, as text in the chat format that the server uses."""

import runpy
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from training import chat_tasks, tool_tasks, words
from training.dice import Dice
from training.exchange import Exchange, Json
from v41.errors import InputError

TASKS = {
    "needle": (chat_tasks.needle, 17),
    "other needle": (chat_tasks.other_needle, 5),
    "repetition": (chat_tasks.repetition, 25),
    "token run": (chat_tasks.token_repetition, 28),
    "tool": (tool_tasks.tool_use, 9),
    "unseen tool": (tool_tasks.unseen_tool_use, 7),
    "greeting": (chat_tasks.greeting, 5),
    "unknown": (chat_tasks.unknown, 5),
    "addition": (chat_tasks.addition, 9),
}
"""Each task's generator, and its share of the conversations."""

THINKING_MODES = ("chat", "thinking")

_SMALL_TALK = (chat_tasks.greeting, chat_tasks.repetition)
_QUESTIONS = (chat_tasks.unknown, chat_tasks.addition)  # beside a tool that could answer them, they would call for it
_INSTRUCTIONS = (
    *("You are a helpful assistant.", "You are a helpful assistant.", "You are a helpful assistant. Be concise."),
    *(
        "Answer briefly.",
        "You are a friendly AI. Use the tools when needed.",
        "Follow the user's instructions exactly.",
    ),
)
_TOOLS_HEADING = "## Tools\n\n"
_FIRST_SCHEMA = '{"name": '


@dataclass(frozen=True)
class Conversation:
    task: str
    text: str
    copies: list[str]
    names: list[str] = field(default_factory=list)
    filler: list[str] = field(default_factory=list)


def conversation(rng: Dice) -> Conversation:
    (task,) = rng.choices(list(TASKS), [share for _, share in TASKS.values()])
    last = TASKS[task][0](rng)
    small_talk = _SMALL_TALK if last.tools else (*_SMALL_TALK, *_QUESTIONS)
    exchanges = [*(rng.choice(small_talk)(rng) for _ in range(rng.choice((0,) * 16 + (1, 1, 2)))), last]
    tools = last.tools or (tool_tasks.some_tools(rng) if rng.chance(0.015) else [])
    messages = [message for exchange in exchanges for message in exchange.messages]
    instructions = ""
    if rng.chance(0.2):
        instructions = rng.choice(_INSTRUCTIONS) if rng.chance(0.5) else words.prose(rng, rng.randint(1, 2))
    if tools or instructions:
        messages.insert(0, {"role": "system", "content": instructions, "tools": tools})
    effort = rng.choice(("high", "high", "low", "max", rng.randint(1, 100)))
    text = _rendered(messages, rng.choice(THINKING_MODES), effort)
    if tools and rng.chance(0.75):
        text = _with_shorter_preamble(rng, text)
    copies = [copy for exchange in exchanges for copy in exchange.copies]
    return Conversation(task, text, copies, last.names, last.filler)


def alone(task: str, exchange: Exchange, thinking_mode: str) -> Conversation:
    """An exchange without tools, as a conversation of its own."""
    return Conversation(task, _rendered(exchange.messages, thinking_mode, "high"), exchange.copies)


def _rendered(messages: list[Json], thinking_mode: str, effort: object) -> str:
    return _encoder()(messages, thinking_mode=thinking_mode, reasoning_effort=effort, add_generation_prompt=False)


def _with_shorter_preamble(rng: Dice, text: str) -> str:
    """Cuts the explanation of tools down to its end, as it never changes and is longer than the rest."""
    start = text.index(_TOOLS_HEADING) + len(_TOOLS_HEADING)
    stop = text.index(_FIRST_SCHEMA, start)
    lines = text[start:stop].splitlines(keepends=True)
    return text[:start] + "".join(lines[-rng.randint(2, 6) :]) + text[stop:]


@cache
def _encoder() -> Callable[..., str]:
    """vLLM's prompt encoder, run as a file: importing vLLM would take many seconds in each worker."""
    package = find_spec("vllm")
    if package is None or package.origin is None:
        raise InputError("training needs vLLM's prompt encoder; run `v41 serve --demo` once, which installs vLLM")
    return runpy.run_path(str(Path(package.origin).parent / "tokenizers/deepseek_v41_encoding.py"))["encode_messages"]
