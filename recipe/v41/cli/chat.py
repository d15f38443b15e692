"""`v41 chat`."""

import asyncio
import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated

import typer

from v41.cli.options import (
    DEFAULT_TIMEOUT_SECONDS,
    DEFAULT_URL,
    EXIT_INTERRUPTED,
    ApiKeyOption,
    ModelNameOption,
    TimeoutOption,
    UrlOption,
    api_key,
)
from v41.errors import InputError
from v41.settings.paths import user_path

if TYPE_CHECKING:
    from v41.checks.validate.reply import Json, Reply

_HELP = "/clear forgets the conversation, /think and /nothink switch thinking, /exit ends. A final \\ continues a line."
_THINKING_COMMANDS = {"/think": True, "/nothink": False}


def chat(
    message: Annotated[
        str | None, typer.Argument(metavar="MESSAGE", help="Answer only this, after any piped text, and exit.")
    ] = None,
    url: UrlOption = DEFAULT_URL,
    key: ApiKeyOption = None,
    model: ModelNameOption = None,
    system: Annotated[str | None, typer.Option(metavar="TEXT", help="A system prompt.")] = None,
    image: Annotated[
        list[str] | None, typer.Option(metavar="FILE", help="An image to send with the first message; repeatable.")
    ] = None,
    thinking: Annotated[bool | None, typer.Option(help="Default: the server's.", show_default=False)] = None,
    max_tokens: Annotated[int | None, typer.Option(metavar="N", min=1, help="The most tokens in a reply.")] = None,
    temperature: Annotated[float | None, typer.Option(metavar="T", min=0, max=2, help="0 is greedy.")] = None,
    timeout: TimeoutOption = DEFAULT_TIMEOUT_SECONDS,
) -> None:
    """Talk to a running server. Replies go to stdout; thinking and speed go to stderr, dimmed."""
    # Imported here so that `v41 --help` does not wait for the openai library.
    from v41.checks.validate.client import RequestError, connect, server_root
    from v41.checks.validate.reply import Messages, user
    from v41.checks.validate.server import Server, discover, thinking_field
    from v41.cli.chat_screen import Screen

    root, secret, screen = server_root(url), api_key(key), Screen()
    attached = images = [_image_part(name) for name in image or ()]
    opening: Messages = [{"role": "system", "content": system}] if system else []
    given = {"max_tokens": max_tokens, "temperature": temperature}
    fields: Json = {name: value for name, value in given.items() if value is not None}
    fields |= {} if thinking is None else thinking_field(thinking)

    async def find_model() -> tuple[str, str]:
        async with connect(root, secret, timeout) as client:
            server = await discover(client, model)
            if images and server.sees_images is False:
                raise InputError(f"the server at {root} takes no images; serve with a projector, as --mmproj names one")
            return server.model, client.quote(server.model)

    async def answer(messages: Messages) -> "Reply":
        async with connect(root, secret, timeout) as client:
            return await Server(client, name, context=None).chat(messages, screen.show, **fields)

    if message is not None and (piped := _piped_text()):
        message = f"{piped}\n\n{message}"  # the text first, so that the next question about it finds it cached
    name, shown_name = asyncio.run(find_model())
    interactive = message is None and sys.stdin.isatty()
    if interactive:
        screen.aside(f"{shown_name} at {root}\n{_HELP}\n")
    history = opening
    for line in _lines(interactive) if message is None else [message]:
        command = line.strip() if message is None else None
        if command in ("/exit", "/quit"):
            break
        elif command == "/clear":
            history = opening
        elif command == "/help":
            screen.aside(f"{_HELP}\n")
        elif command in _THINKING_COMMANDS:
            fields |= thinking_field(_THINKING_COMMANDS[command])
        elif command != "":
            try:
                reply = asyncio.run(answer([*history, user(line, attached)]))
            except (KeyboardInterrupt, RequestError) as error:
                screen.end_line()
                if interactive:
                    screen.aside(f"{str(error) or 'Stopped'}\nThat turn is left out of the conversation.\n")
                    continue
                raise error if isinstance(error, RequestError) else typer.Exit(EXIT_INTERRUPTED) from None
            history, attached = [*history, user(line, attached), reply.as_message()], []
            screen.end_line()
            screen.aside(f"{_speed(reply)}\n")


def _piped_text() -> str:
    if sys.stdin is None or sys.stdin.isatty():
        return ""
    try:
        return sys.stdin.buffer.read().decode("utf-8-sig").replace("\r\n", "\n").rstrip()
    except UnicodeDecodeError:
        raise InputError("the piped input is not UTF-8 text") from None
    except OSError:  # nohup leaves it open for writing only
        return ""


def _image_part(name: str) -> "Json":
    from v41.checks.validate.reply import image_part
    from v41.model.image import open_image

    path = user_path(name, "--image")
    try:
        data = path.read_bytes()
        return image_part(data, f"image/{open_image(data).format}".lower().replace("mpo", "jpeg"))
    except OSError as error:
        raise InputError(f"cannot read the image {path}: {error.strerror}") from None
    except InputError as error:
        raise InputError(f"the image {path} {error}") from None


def _lines(interactive: bool) -> Iterator[str]:
    if interactive:
        with suppress(ImportError):
            import readline  # noqa: F401  # gives input() editing and history
    pending = ""
    while True:
        try:
            line = input(("... " if pending else "\n> ") if interactive else "")
        except EOFError:
            return
        except KeyboardInterrupt:
            if not interactive:
                raise
            # One press too many, when stopping a reply, must not cost the conversation.
            print("\n/exit or Ctrl-D ends the chat.", file=sys.stderr)
            pending = ""
            continue
        except UnicodeDecodeError:
            raise InputError(f"the input is not {sys.stdin.encoding} text") from None
        if line.endswith("\\"):
            pending += f"{line[:-1]}\n"
        else:
            yield pending + line
            pending = ""


def _speed(reply: "Reply") -> str:
    parts = [f"first token in {reply.first_token_seconds:.2f} s"]
    if reply.usage.completion_tokens is not None:
        decoded, seconds = reply.decoded_tokens, reply.decode_seconds
        rate = f" at {decoded / seconds:.1f} a second" if decoded and seconds else ""
        parts.append(f"{reply.usage.completion_tokens:,} tokens{rate}")
    if reply.usage.prompt_tokens is not None:
        cached = f", {reply.cached_tokens:,} cached" if reply.cached_tokens else ""
        parts.append(f"prompt of {reply.usage.prompt_tokens:,}{cached}")
    if reply.finish_reason == "length":
        parts.append("cut off by the token limit")
    return f"[{'; '.join(parts)}]"
