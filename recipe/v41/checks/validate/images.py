"""Does the model read what a picture shows? Each has its own number, so a reply from the wrong cache entry fails."""

import io
from dataclasses import dataclass
from random import Random

from PIL import Image, ImageDraw, ImageFont

from v41.checks.validate.check import Check, Table, figure
from v41.checks.validate.reply import image_part, user
from v41.checks.validate.sizing import fitting_lengths

_SIZES = ((640, 480), (640, 480), (1920, 1080))
_QUESTION = "What number does the image show? Answer with its digits alone."
_TOKENS = 30
_PROMPT_TOKENS = 1100


@dataclass(frozen=True)
class ImageRow:
    size: str
    number: int
    found: bool
    prompt_tokens: int | None
    first_token_seconds: float | None
    reply: str


class Images(Check[ImageRow]):
    name = "images"
    title = "Reading images"

    def prepare(self) -> None:
        self._tokens = self.options.tokens or _TOKENS
        fitting_lengths(None, [_PROMPT_TOKENS], self.server.context, self._tokens)

    async def run(self) -> None:
        numbers = Random(self.options.seed).sample(range(1000, 10_000), len(_SIZES))
        for (width, height), number in zip(_SIZES, numbers, strict=True):
            size = f"{width} × {height}"
            with self.step(size):
                question = user(_QUESTION, [image_part(draw_number(number, width, height), "image/png")])
                reply = await self.server.ask([question], self._tokens)
                found, quoted = str(number) in reply.text.replace(",", ""), self.server.client.quote(reply.text)
                tokens = reply.usage.prompt_tokens
                self.rows.append(ImageRow(size, number, found, tokens, reply.first_token_seconds, quoted))
                if not found:
                    self.failures.append(f"{size}: the reply lacks the number {number}")

    def headline(self) -> str:
        return f"{sum(row.found for row in self.rows)} of {len(_SIZES)} read"

    def table(self) -> Table:
        rows: list[tuple[str, ...]] = [
            (row.size, str(row.number), figure(row.prompt_tokens), figure(row.first_token_seconds, 2), row.reply)
            for row in self.rows
        ]
        return Table(("pixels", "number", "prompt tokens", "first token, s", "reply"), rows, (0, 4))


def draw_number(number: int, width: int, height: int) -> bytes:
    """A PNG file."""
    image, file = Image.new("RGB", (width, height), "white"), io.BytesIO()
    font = ImageFont.load_default(size=height // 4)
    ImageDraw.Draw(image).text((width / 2, height / 2), str(number), fill="black", font=font, anchor="mm")
    image.save(file, "PNG")
    return file.getvalue()
