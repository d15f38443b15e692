"""A round's small copies: copying.cu."""

from collections.abc import Sequence
from itertools import zip_longest

from torch import Tensor

from v41.ops.cuda.base import KernelOps, contiguous
from v41.ops.toolchain.arguments import Argument

_WORD_BYTES = 4


class CopyingOps(KernelOps):
    def copy_parts(self, targets: Sequence[Tensor], sources: Sequence[Tensor], clock: Tensor | None = None) -> None:
        most = self.launcher.constant("copy_parts", "PARTS")
        if not len(targets) == len(sources) <= most:
            raise ValueError(f"one launch copies up to {most} pairs, not {len(sources)} sources to {len(targets)}")
        counts = list(map(_words, targets, sources))
        arguments: dict[str, Argument] = {"clock": None if clock is None else contiguous(clock, 1)}
        for part, target, source, words in zip_longest(range(most), targets, sources, counts):
            arguments |= {f"target{part}": target, f"source{part}": source, f"words{part}": words or 0}
        self.launcher.launch("copy_parts", (self._blocks(max(counts), "copy_parts"), len(counts)), **arguments)

    def copy_when_ready(self, target: Tensor, source: Tensor, ready: Tensor, timeout: int, waited: Tensor) -> None:
        self.launcher.launch(
            "copy_when_ready",
            (1,),
            target=target,
            source=source,
            words=_words(target, source),
            ready=contiguous(ready, 1),
            timeout=timeout,
            waited=contiguous(waited, 1),
        )


def _words(target: Tensor, source: Tensor) -> int:
    if target.dtype != source.dtype:
        raise TypeError(f"a copy cannot turn {source.dtype} into {target.dtype}")
    for tensor in (target, source):
        if contiguous(tensor, *source.shape).nbytes % _WORD_BYTES or tensor.data_ptr() % _WORD_BYTES:
            raise ValueError(f"a part of {tensor.nbytes} bytes is not whole, aligned words")
    return source.nbytes // _WORD_BYTES
