"""Lets an observer watch each layer, op and collective as it runs, by wrapping them for a while."""

from collections.abc import Callable, Generator, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from enum import Enum, auto
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch.autograd.profiler import record_function

from v41.checkpoint.geometry import Geometry
from v41.comm.group import Wait
from v41.model.residual import Residual
from v41.model.step import Step
from v41.model.transformer import Tap, Transformer
from v41.ops.interface import Ops
from v41.ops.playback import run_directly

_OVERLAPPED = ("start_gather", "start_reduce_scatter", "start_all_to_all")
_COLLECTIVES = ("all_reduce", "gather_columns", *_OVERLAPPED)


class Kind(Enum):
    LAYER = auto()
    DRAFTER_LAYER = auto()
    OP = auto()
    COLLECTIVE = auto()
    WAIT = auto()  # for a collective that runs beside the kernels. Its argument is the call that started it


@dataclass(frozen=True)
class Call:
    kind: Kind
    name: str
    geometry: Geometry  # the target's, or the drafter's
    arguments: tuple[Any, ...] = ()


Observer = Callable[[Call], AbstractContextManager[object]]
"""Returns a context that is open while the call runs. These can nest, since ops may call ops."""


@contextmanager
def observing(target: Transformer, observer: Observer) -> Iterator[None]:
    """Reports `target`'s calls to `observer`, but none from a graph's replay. Meanwhile chunks use no playback.

    A layer lasts until the next one's input is ready, so it includes the next one's Engram.
    """
    run_layers = Transformer.run_layers

    def run_observed_layers(model: Transformer, step: Step, tap: Tap | None = None) -> Generator[int, None, Residual]:
        kind, label = (Kind.LAYER, "layer") if model is target else (Kind.DRAFTER_LAYER, "drafter layer")
        with ExitStack() as open_layer:

            def next_layer(layer: int, residual: Residual) -> None:
                open_layer.close()
                open_layer.enter_context(observer(Call(kind, f"{label} {layer}", model.ops.geometry)))
                if tap is not None:
                    tap(layer, residual)

            return (yield from run_layers(model, step, next_layer))

    def observed(kind: Kind, name: str, method: Callable[..., Any]) -> Callable[..., Any]:
        def run(owner: Any, *arguments: Any, **named: Any) -> Any:
            geometry = (owner if kind is Kind.OP else target.ops).geometry
            call = Call(kind, name, geometry, (*arguments, *named.values()))
            with observer(call):
                result = method(owner, *arguments, **named)
            return partial(observed_wait, call, result) if name in _OVERLAPPED else result

        return run

    def observed_wait(start: Call, wait: Wait) -> None:
        with observer(Call(Kind.WAIT, f"wait for {start.name}", start.geometry, (start,))):
            wait()

    # On the classes, as the drafter has a copy of the target's ops.
    wrapped = (Kind.OP, type(target.ops), Ops.__abstractmethods__), (Kind.COLLECTIVE, type(target.group), _COLLECTIVES)
    with ExitStack() as patches:
        patches.enter_context(patch.object(Transformer, "run_layers", run_observed_layers))
        patches.enter_context(patch.object(Transformer, "playback_for", lambda *_: nullcontext(run_directly)))
        for kind, owner, names in wrapped:
            for name in names:
                patches.enter_context(patch.object(owner, name, observed(kind, name, getattr(owner, name))))
        yield


@contextmanager
def marked_range(name: str, device: torch.device) -> Iterator[None]:
    """Marks a named range for torch's profiler and, through NVTX, for Nsight Systems."""
    with ExitStack() as ranges:
        ranges.enter_context(record_function(name))
        if device.type == "cuda":
            torch.cuda.nvtx.range_push(name)
            ranges.callback(torch.cuda.nvtx.range_pop)
        yield
