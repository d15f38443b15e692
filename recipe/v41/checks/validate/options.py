"""The sizes of a run. None leaves a size to each check."""

from dataclasses import dataclass

CHECKS = ("needle", "ttft", "decode", "turns", "tools", "concurrency", "soak")
"""The checks that `all` runs. They need no file and no network."""
IMAGES = "images"
"""`all` adds it if the server says that it takes images."""
QUALITY = "quality"
TEXTS_URL = (
    "https://raw.githubusercontent.com/05yuki/deepseek-v4.1-flash-1017-ktransformers/"
    "00fd12a0b3e59cbf7dcc62b7341415fcdd3fc9a6/tools/nll-text"
)


@dataclass(frozen=True)
class Options:
    seed: int = 0
    lengths: tuple[int, ...] | None = None
    tokens: int | None = None
    depths: tuple[float, ...] = (0.1, 0.5, 0.9)
    prompts: int = 8
    follow_ups: int = 3
    conversations: int = 1
    thinking: bool = False
    cache: bool = True
    calls: int = 10
    requests: int = 80
    clients: int = 4
    cancel: float = 0.2
    tolerance: float = 0.5
    pid: int | None = None
    texts: tuple[str, ...] = ()
    expect_loss: float | None = None
