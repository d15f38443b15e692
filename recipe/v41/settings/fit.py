"""Decides what the user left open, from the machine and then from the model."""

import logging
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from v41.errors import InputError
from v41.settings.choices import Choice, Choices
from v41.settings.cpus import find_cpus
from v41.settings.gpus import find_gpus
from v41.settings.paths import default_state_dir

logger = logging.getLogger(__name__)


def fit_to_machine(choices: Choices) -> Choices:
    """Settles `device`, and gives `tp` a rank for each GPU unless the user chose it."""
    device, tp = choices["device"], choices["tp"]
    natural_tp = Choice(1, "machine", "one rank on a CPU")
    if device.value != "cpu":
        gpus = find_gpus()
        if device.value == "auto":
            device = Choice("cuda" if gpus.count else "cpu", "machine", gpus.evidence)
            logger.info("chose --device %s: %s", device.value, gpus.evidence)
        elif not gpus.count:
            raise InputError(f"{device.detail} is cuda, but {gpus.evidence}; only cpu and auto work here")
        if gpus.count:
            natural_tp = Choice(gpus.count, "machine", "a rank for each GPU")
            if tp.value is not None and tp.value > gpus.count:
                logger.warning("%d ranks will share cards, which is only good for tests: %s", tp.value, gpus.evidence)
    return choices | {"device": device, "tp": natural_tp if tp.value is None else tp}


def fit_to_cards(choices: Choices, cards: int) -> Choices:
    """As `fit_to_machine`, for a machine that the user describes."""
    tp = Choice(cards, "machine", "a rank for each GPU") if choices["tp"].value is None else choices["tp"]
    return choices | {"device": Choice("cuda", "flag", "--gpus"), "tp": tp}


def fit_to_cpus(choices: Choices) -> Choices:
    """Turns `spin_waits` off where the ranks, whose number must be settled, would starve each other."""
    if choices["device"].value != "cuda" or not spin_waits_is_unset(choices):
        return choices
    if (shortage := find_cpus().shortage(choices["tp"].value)) is None:
        return choices
    logger.warning("waits will yield the CPU, so decoding is somewhat slower: this process has %s", shortage)
    return choices | {"spin_waits": Choice(False, "machine", shortage)}


def spin_waits_is_unset(choices: Choices) -> bool:
    """Whether the user has left `spin_waits` to us."""
    return choices["spin_waits"].origin == "default"


def settle_paths(choices: Choices) -> Choices:
    """Gives `state_dir` its default, and makes every path absolute."""
    if choices["state_dir"].value is None:
        choices = choices | {"state_dir": Choice(default_state_dir(), "default")}
    paths = {name: choice for name, choice in choices.items() if isinstance(choice.value, Path)}
    return choices | {name: replace(choice, value=choice.value.absolute()) for name, choice in paths.items()}


def fit_to_model(choices: Choices, context_length: int, check_tp: Callable[[int], object]) -> Choices:
    """Cuts our own `tp` and `max_model_len` to what the model allows, and refuses a user's that it does not.

    `check_tp` raises InputError for a number of ranks that the model's shapes do not divide by.
    """
    return choices | {
        "tp": _fit_tp(choices["tp"], check_tp),
        "max_model_len": _fit_length(choices["max_model_len"], context_length),
    }


def _fit_tp(tp: Choice, check_tp: Callable[[int], object]) -> Choice:
    if tp.origin != "machine":
        check_tp(tp.value)
        return tp
    ranks = next((ranks for ranks in range(tp.value, 1, -1) if _passes(check_tp, ranks)), 1)
    if ranks == tp.value:
        return tp
    reason = f"the most of the {tp.value} GPUs that the model's shapes divide by"
    logger.warning("chose --tp %d: %s", ranks, reason)
    return Choice(ranks, "model", reason)


def _passes(check_tp: Callable[[int], object], ranks: int) -> bool:
    try:
        check_tp(ranks)
    except InputError:
        return False
    return True


def _fit_length(length: Choice, context_length: int) -> Choice:
    if length.value <= context_length:
        return length
    if length.origin != "phase":
        raise InputError(f"{length.detail} is {length.value:,}; this model's context allows 1 to {context_length:,}")
    return Choice(context_length, "model", f"the model's context; {length.detail} allows {length.value:,}")
