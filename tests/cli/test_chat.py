import io
import sys
import unittest.mock

import pytest

from tests.checks.validate.mock_server import Clock, Mock, Refusal, serving
from tests.data_files import VISION_DIR
from tests.vision import image_url


@pytest.fixture
def mock():
    with serving(Mock()) as server:
        yield server


@pytest.fixture
def chat(v41, mock, monkeypatch):
    def run(*arguments, typed="", terminal=False):
        monkeypatch.setattr(
            sys, "stdin", io.TextIOWrapper(io.BytesIO(typed if isinstance(typed, bytes) else typed.encode()))
        )
        for stream in (sys.stdin, sys.stderr):
            monkeypatch.setattr(stream, "isatty", lambda: terminal)
        return v41("chat", "--url", mock.url, *arguments)

    return run


def said(body):
    return [message["content"] for message in body["messages"]]


def test_one_message_with_its_speed(chat, mock, monkeypatch):
    mock.clock = Clock()
    monkeypatch.setattr("v41.checks.validate.client.perf_counter", mock.clock)
    result = chat("Hello", "--max-tokens", 7, "--temperature", 0)
    assert (result.returncode, result.stdout) == (0, "a0 a1 a2 a3 a4 a5 a6 \n")
    assert result.stderr == (
        "[first token in 0.25 s; 7 tokens at 60.0 a second; prompt of 3; cut off by the token limit]\n"
    )
    assert (mock.chats[0]["stream"], mock.chats[0]["temperature"]) == (True, 0)


def test_thinking_is_dim_on_a_terminal_and_apart_from_the_reply(chat, mock):
    mock.says = "Yes.\x1b[2J"
    result = chat("Hello", "--thinking", terminal=True)
    assert result.stdout == "Yes.\N{REPLACEMENT CHARACTER}[2J\n"
    assert result.stderr.startswith("\x1b[2mLet me \x1b[0m\x1b[2mthink.\x1b[0m\n")
    assert chat("Hello", "--thinking").stderr.startswith("Let me think.\n")


def test_a_conversation_and_its_commands(chat, mock):
    mock.says = "Yes."
    result = chat("--system", "Be brief.", typed="one\n\n/think\ntwo\\\nlines\n/clear\n/nothink\nthree\n/exit\nfour\n")
    assert (result.returncode, result.stdout) == (0, "Yes.\n" * 3)
    assert list(map(said, mock.chats)) == [
        ["Be brief.", "one"],
        ["Be brief.", "one", "Yes.", "two\nlines"],
        ["Be brief.", "three"],
    ]
    assert [body.get("chat_template_kwargs", {}).get("thinking") for body in mock.chats] == [None, True, False]


def test_a_failed_turn_ends_a_script_but_not_a_person(chat, mock):
    def refuse(body):
        if said(body)[-1] == "bad":
            raise Refusal(400, "too long")

    mock.on_chat, mock.says = refuse, "Yes."
    scripted = chat(typed="bad\ngood\n")
    assert (scripted.returncode, scripted.stderr) == (1, "v41: error: HTTP 400 from /v1/chat/completions: too long\n")
    typed = chat(typed="bad\ngood\n", terminal=True)
    assert (typed.returncode, said(mock.chats[-1])) == (0, ["good"])
    assert "too long" in typed.stderr


def test_ctrl_c_at_the_prompt_drops_the_line_and_keeps_the_conversation(chat, mock, monkeypatch):
    def keys(*presses):
        monkeypatch.setattr("builtins.input", unittest.mock.Mock(side_effect=presses))

    mock.says = "Yes."
    keys("one", "half a\\", KeyboardInterrupt, "two", EOFError)
    assert chat(terminal=True).returncode == 0
    assert said(mock.chats[-1]) == ["one", "Yes.", "two"]
    keys(KeyboardInterrupt, EOFError)
    assert chat().returncode == 130


def test_input_that_is_not_text(v41, mock, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"\xff\n"), encoding="utf-8"))
    result = v41("chat", "--url", mock.url)
    assert (result.returncode, result.stderr) == (2, "v41: error: the input is not utf-8 text\n")


@pytest.mark.parametrize("piped", ["  é\n\n/exit\n", "\ufeff  é\r\n\r\n/exit\r\n"])
def test_piped_text_and_a_question_are_one_message(chat, mock, piped):
    assert chat("Why?", typed=piped).returncode == 0
    assert list(map(said, mock.chats)) == [["  é\n\n/exit\n\nWhy?"]]


def test_a_question_reads_no_terminal_and_no_bytes_that_are_not_text(chat, mock):
    chat("Why?", typed="typed ahead", terminal=True)
    chat("Why?", typed="\n")
    assert list(map(said, mock.chats)) == [["Why?"]] * 2
    refused = chat("Why?", typed="é".encode("utf-16"))
    assert (refused.returncode, refused.stderr) == (2, "v41: error: the piped input is not UTF-8 text\n")


def test_the_key(chat, mock, monkeypatch):
    mock.key = "a-key-made-up-for-the-tests"
    assert "wants a valid key" in chat("Hello").stderr
    monkeypatch.setenv("VLLM_API_KEY", mock.key)
    assert chat("Hello").returncode == 0


def test_an_image_goes_with_the_first_message_and_a_bad_one_is_named(chat, mock, tmp_path):
    image, sent = VISION_DIR / "small.png", []
    mock.on_chat = lambda body: sent.append(said(body))
    assert chat("--image", image, typed="What?\nWhy?\n").returncode == 0
    assert sent[-1][::2] == [[image_url(image.name), {"type": "text", "text": "What?"}], "Why?"]
    assert "cannot read the image" in chat("--image", tmp_path / "absent.png", "Hi").stderr
    assert "is not a PNG" in chat("--image", __file__, "Hi").stderr
    mock.modalities = ["text"]
    assert "takes no images" in chat("--image", image, "Hi").stderr
