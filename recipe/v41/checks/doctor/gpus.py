"""The checks of the driver and the cards, in order. Those that initialise CUDA do so in children."""

from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

from v41.checks.doctor import health
from v41.checks.doctor.cards import BUSY_BYTES, Card, read_card, read_driver, volta_cards_on_bus
from v41.checks.doctor.findings import Finding, failed, guarded, skipped
from v41.checks.doctor.peers import check_peers
from v41.checks.doctor.software import check_driver, check_missing_driver, check_torch, check_unlisted_cards
from v41.checks.doctor.uplink import check_uplink
from v41.errors import FaultError
from v41.settings.environment import visible_devices
from v41.settings.gpus import find_gpus, nvml

ROOT = Path("/")  # of /sys and /proc


def check_gpus(ranks: int | None, measure: bool) -> Iterator[Finding]:
    """Checks the cards that `ranks` ranks would use, or all. Without `measure` it only queries, which is instant."""
    try:
        gpus = find_gpus()
    except FaultError as error:
        remedy = "Reboot if the driver was updated. Otherwise run `nvidia-smi`, and look for Xid lines in `sudo dmesg`"
        yield failed("driver", str(error).partition(". ")[0], remedy)
    else:
        if gpus.count:
            with nvml():  # held, as without persistence mode each start of NVML takes seconds
                yield from guarded("cards", partial(_check_cards, gpus.uuids[:ranks], measure))
            return
        if gpus.installed:
            yield failed("cards", gpus.evidence, "Unset CUDA_VISIBLE_DEVICES, or list cards from `nvidia-smi -L` in it")
        else:
            yield check_missing_driver(gpus.evidence, ROOT)
    yield from guarded("torch", lambda: [check_torch([])])


def has_unusable_volta_cards() -> bool:
    """For a machine that offers no card: whether it has V100s which the user did not mean to hide."""
    return visible_devices() is None and volta_cards_on_bus(ROOT) > 0


def _check_cards(uuids: Sequence[str], measure: bool) -> Iterator[Finding]:
    driver, cards = read_driver(), [read_card(number, uuid) for number, uuid in enumerate(uuids)]
    yield check_driver(driver, cards, ROOT)
    yield from guarded("torch", lambda: [check_torch(cards)])
    yield from health.check_cards(driver, cards)
    yield from check_unlisted_cards(driver, ROOT)
    yield from health.check_free_memory(cards)
    yield from health.check_ecc(cards)
    yield from health.check_power(cards)
    yield health.check_nvlink(driver, cards)
    busy = [card for card in cards if card.free_bytes is not None and card.free_bytes < BUSY_BYTES]
    if measure and not busy:
        yield from guarded("transfers", partial(_measure, cards))
        return
    yield from health.check_links({card: card.link for card in cards}, loaded=False)
    if measure:
        yield skipped("transfers", f"{busy[0]} is in use; stop what runs on it to time the uplink and the pairs")


def _measure(cards: Sequence[Card]) -> Iterator[Finding]:
    cuda_starts = yield from check_uplink(cards)
    if cuda_starts:
        yield from check_peers(cards)
