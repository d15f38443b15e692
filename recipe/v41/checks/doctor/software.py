"""The driver, torch and the compilers."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import torch

from v41.checks.doctor.cards import Card, Driver, has_open_kernel_module, volta_cards_on_bus
from v41.checks.doctor.findings import Finding, failed, ok, refusal, unknown, warning
from v41.comm.peer import peer_kernels
from v41.errors import FaultError
from v41.ops.toolchain.build import ensure_built
from v41.ops.toolchain.host import build_host_libraries
from v41.ops.toolchain.targets import VOLTA, Target
from v41.settings.paths import host_compiler

_LAST_VOLTA_BRANCH = 580
_CUDA = (12, 8)  # of torch's libraries and of NVRTC
_INSTALL_DRIVER = (
    f"Install NVIDIA's driver of branch {_LAST_VOLTA_BRANCH}, the last for Volta, with its proprietary kernel module "
    f"and not the open one (Ubuntu: nvidia-driver-{_LAST_VOLTA_BRANCH}-server), then reboot"
)
_PASS_CARDS = "In a container, pass the cards in with --gpus all"
_START_CARDS = (
    "Look for NVRM lines in `sudo dmesg`: a card that is short of address space needs Above 4G Decoding in the BIOS, "
    "and one that fell off the bus needs its power cables checked"
)


def check_missing_driver(cause: str, root: Path) -> Finding:
    """The driver's finding for a machine that offers no card."""
    if volta_cards := volta_cards_on_bus(root):
        detail = f"{cause}, yet the PCI bus has {volta_cards} Volta card(s){_module_note(root)}"
        return failed("driver", detail, f"{_INSTALL_DRIVER}. {_START_CARDS}. {_PASS_CARDS}")
    return failed("driver", cause, f"{_INSTALL_DRIVER}. {_PASS_CARDS}. Without a GPU, only small models run: --demo")


def check_driver(driver: Driver, cards: Sequence[Card], root: Path) -> Finding:
    cuda = driver.cuda_version
    detail = f"{driver.version or 'of an unknown version'}" + (f", for CUDA {cuda[0]}.{cuda[1]}" if cuda else "")
    too_new = (driver.branch or 0) > _LAST_VOLTA_BRANCH
    # Such a driver may load for another card, and then leaves the Volta ones out of its list.
    left_out = driver.volta_cards == 0 and volta_cards_on_bus(root)
    if too_new and (left_out or any(card.is_volta for card in cards)):
        return failed("driver", f"{detail}: this branch has dropped Volta", _INSTALL_DRIVER)
    if left_out and has_open_kernel_module(root):
        return failed("driver", f"{detail}{_module_note(root)}", _INSTALL_DRIVER)
    if cuda is None:
        return unknown("driver", f"NVML does not say which CUDA the driver runs; it is {detail}")
    if cuda[0] < _CUDA[0]:
        return failed("driver", f"{detail}: too old for CUDA {_CUDA[0]}", _INSTALL_DRIVER)
    if cuda < _CUDA:
        risk = f"older than v41's CUDA {_CUDA[0]}.{_CUDA[1]}, so it can load machine code for Volta, but no PTX"
        return warning("driver", f"{detail}: {risk}", _INSTALL_DRIVER)
    return ok("driver", detail)


def check_unlisted_cards(driver: Driver, root: Path) -> Iterator[Finding]:
    """Warns if the driver lists only some of the Volta cards. If it lists none, `check_driver` reports that."""
    if driver.volta_cards and driver.volta_cards < (on_bus := volta_cards_on_bus(root)):
        detail = f"the PCI bus has {on_bus} Volta cards, and the driver lists only {driver.volta_cards}"
        yield warning("cards", detail, f"{_START_CARDS}. {_PASS_CARDS}")


def check_torch(cards: Sequence[Card]) -> Finding:
    """Checks that torch has code for these cards, or for a V100 if there is none."""
    architectures = torch_architectures()
    wanted = sorted({card.capability for card in cards if card.capability}) or [VOLTA]
    if lacking := [f"sm_{major}{minor}" for major, minor in wanted if not _runs_on((major, minor), architectures)]:
        built_for = " ".join(architectures) or "the CPU"
        return failed(
            "torch",
            f"{torch.__version__} has no code for {', '.join(lacking)}, only for {built_for}",
            "Install v41 again in a new environment, or delete .venv and run scripts/v41. "
            "`pip install vllm` and newer builds of torch replace the one that has sm_70",
        )
    return ok("torch", f"{torch.__version__}, with {' '.join(architectures)}")


def torch_architectures() -> list[str]:
    # torch.cuda.get_arch_list gives the same, but only if there is a GPU, and it initialises CUDA to find out.
    return (torch._C._cuda_getArchFlags() or "").split() if torch.backends.cuda.is_built() else []


def check_compilers(on_gpus: bool, build: bool) -> Iterator[Finding]:
    """Checks the compilers. With `build` they compile any uncached host libraries, and one unit of kernels."""
    try:
        compiler = host_compiler()
    except FaultError as error:
        yield refusal("compiler", error)
    else:
        try:
            built = f", which builds {len(build_host_libraries())} host libraries" if build else ""
            yield ok("compiler", f"{compiler}{built}")
        except FaultError as error:
            yield failed("compiler", str(error), "Install g++ 9 or later, or name another compiler in CXX")
    if on_gpus and build:
        try:
            ensure_built(Target.SM_70, peer_kernels())
            yield ok("kernel build", "NVRTC and ptxas build for sm_70")
        except FaultError as error:
            yield failed("kernel build", str(error), "Install v41 again, or name a writable folder in V41_CACHE_DIR")


def _runs_on(capability: tuple[int, int], architectures: Sequence[str]) -> bool:
    """Machine code runs on later cards of its own major version, and PTX on all later cards."""
    for architecture in architectures:
        kind, _, number = architecture.partition("_")
        built_for = divmod(int(number.rstrip("af")), 10)
        if built_for <= capability and (kind == "compute" or built_for[0] == capability[0]):
            return True
    return False


def _module_note(root: Path) -> str:
    return "; the open kernel module is loaded, which cannot drive Volta" if has_open_kernel_module(root) else ""
