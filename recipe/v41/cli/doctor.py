"""`v41 doctor`."""

import json
import shlex
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict
from itertools import cycle, islice
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.console import Console
from rich.table import Table
from rich.text import Text

from v41.checks.doctor.findings import Finding, Status, failed, guarded, ok, refusal, skipped, unknown, warning
from v41.cli.options import (
    DEFAULT,
    CacheRamOption,
    ChunkOption,
    ConfigOption,
    DraftOption,
    EngramRamOption,
    JsonOption,
    MaxModelLenOption,
    MaxNumSeqsOption,
    OffloadOption,
    PhaseOption,
    TpOption,
    text_option,
)
from v41.errors import FaultError, InputError
from v41.settings.choices import Choices, gather
from v41.settings.fit import fit_to_cards, fit_to_machine
from v41.settings.gpus import find_gpus
from v41.settings.machine import MIB, Machine, find_host_bytes, find_machine
from v41.settings.paths import cache_dir, user_path

if TYPE_CHECKING:
    from v41.checkpoint.files import Checkpoint

_STYLES = {Status.OK: "green", Status.WARNING: "yellow", Status.FAILED: "bold red"}
_STATUS_WIDTH, _CHECK_WIDTH = 7, 13


def doctor(
    model: Annotated[
        str | None, text_option("PATH", "The checkpoint to plan for, and whose disk to time.", "the IQ2_XXS release")
    ] = None,
    draft: DraftOption = None,
    disk: Annotated[
        str | None, text_option("DIR", "Without --model: a folder on the disk to time.", "v41's cache folder")
    ] = None,
    quick: Annotated[bool, typer.Option("--quick", help="Compile and time nothing, and leave the GPUs idle.")] = False,
    phase: PhaseOption = None,
    config: ConfigOption = None,
    device: Annotated[str | None, text_option("auto|cpu|cuda", "cpu leaves out the GPUs.", DEFAULT.device)] = None,
    tp: TpOption = None,
    host: Annotated[str | None, text_option("ADDRESS", "The address to try.", DEFAULT.host)] = None,
    port: Annotated[str | None, text_option("N", "The port to try.", DEFAULT.port)] = None,
    max_model_len: MaxModelLenOption = None,
    chunk: ChunkOption = None,
    max_num_seqs: MaxNumSeqsOption = None,
    offload: OffloadOption = None,
    cache_ram: CacheRamOption = None,
    engram_ram: EngramRamOption = None,
    json_output: JsonOption = False,
) -> None:
    """Check this machine for serving, and name the remedy for each fault. Exits 1 if a check fails."""
    flags = {"phase": phase, "model": model, "device": device, "tp": tp, "host": host, "port": port}
    flags |= {"max_model_len": max_model_len, "chunk": chunk, "offload": offload, "cache_ram": cache_ram}
    flags |= {"engram_ram": engram_ram}
    flags |= {"max_num_seqs": max_num_seqs}
    choices = gather(flags | {"draft": draft}, config)
    scratch = None if disk is None else user_path(disk, "--disk")

    findings = []
    for finding in _findings(choices, scratch, measure=not quick):
        findings.append(finding)
        if not json_output:
            _print(finding)
    faults = list(dict.fromkeys(finding.check for finding in findings if finding.status == Status.FAILED))
    if json_output:
        print(json.dumps({"ok": not faults, "findings": [asdict(finding) for finding in findings]}, indent=2))
    else:
        counts = Counter(finding.status for finding in findings)
        print("\n" + ", ".join(f"{counts[status]} {status}" for status in Status if counts[status]))
    if faults:
        raise FaultError(f"this machine is not ready: see {', '.join(faults)}")


def _findings(choices: Choices, scratch: Path | None, measure: bool) -> Iterator[Finding]:
    from v41.checkpoint.files import open_checkpoint
    from v41.checkpoint.release import release_checkpoint
    from v41.checks.doctor.gpus import check_gpus
    from v41.checks.doctor.host import check_cpus
    from v41.checks.doctor.software import check_compilers

    on_gpus = choices["device"].value != "cpu"
    fitted = _fitted(choices)
    # Memory is measured first, or the probes' own contexts would count against the plan.
    try:
        machine = _machine(fitted, real_cards=_has_cards())
    except FaultError as error:
        machine = None
        yield unknown("plan", str(error))

    yield from check_gpus(choices["tp"].value, measure) if on_gpus else [skipped("GPUs", "--device is cpu")]
    yield from guarded("compiler", lambda: check_compilers(on_gpus, build=measure))
    yield from guarded("CPUs", lambda: [check_cpus(fitted)])
    yield from guarded("shared memory", lambda: [_check_shared_memory(fitted["tp"].value, fitted["device"].value)])
    yield _check_port(choices["host"].value, choices["port"].value)

    path, checkpoint = choices["model"].value, None
    try:
        checkpoint = release_checkpoint() if path is None else open_checkpoint(path)
    except InputError as error:
        yield failed("checkpoint", str(error), f"`v41 verify {shlex.quote(str(path))}` checks every file")
    if measure:
        yield from guarded("disk", lambda: [_check_disk(choices, checkpoint if path else None, scratch)])
    if checkpoint is not None and machine is not None:
        yield from guarded("plan", lambda: _check_memory(fitted, checkpoint, machine, measure))


def _has_cards() -> bool:
    try:
        return find_gpus().count > 0
    except FaultError:  # the driver's check reports this
        return False


def _fitted(choices: Choices) -> Choices:
    """Fits `choices` to this machine. Without cards it assumes the reference box's, so the RAM can still be judged."""
    from v41.cli.bench.reference_box import CARDS

    if choices["device"].value == "cpu":
        return fit_to_machine(choices)
    return fit_to_cards(choices, find_gpus().count if _has_cards() else len(CARDS))


def _machine(fitted: Choices, real_cards: bool) -> Machine:
    from v41.cli.bench.reference_box import CARDS

    device = fitted["device"].value
    if real_cards or device == "cpu":
        return find_machine(device, fitted["tp"].value)
    return Machine(min(CARDS), find_host_bytes())


def _check_shared_memory(ranks: int, device: str) -> Finding:
    from v41.comm.shared_memory import SHM, ample_shared_bytes, free_shared_bytes, least_shared_bytes
    from v41.plugin.launcher.preflight import check_shared_memory

    if ranks == 1:
        return skipped("shared memory", "one rank")
    try:
        check_shared_memory(ranks, device)
    except FaultError as error:
        return refusal("shared memory", error)
    if device == "cuda" and (free := free_shared_bytes()) < (ample := ample_shared_bytes(ranks)):
        detail = f"{SHM} has {free // MIB} MiB free, and with under {ample // MIB} long prompts may be read more slowly"
        return warning("shared memory", detail, "Start the container with --shm-size 2g or --ipc=host")
    return ok("shared memory", f"has the {least_shared_bytes(ranks, device) // MIB} MiB that {ranks} ranks need")


def _check_port(host: str, port: int) -> Finding:
    from v41.plugin.launcher.preflight import reserve_port

    try:
        with reserve_port(host, port):
            return ok("port", f"{port} is free on {host}")
    except InputError as error:
        return refusal("port", error)


def _check_disk(choices: Choices, checkpoint: "Checkpoint | None", scratch: Path | None) -> Finding:
    from v41.checks.doctor.disk import check_scratch_reads, check_table_reads

    readers = choices["engram_readers"].value
    if scratch is None and checkpoint is not None:
        return check_table_reads(checkpoint.engram_table, readers)
    return check_scratch_reads(scratch or cache_dir(), readers)


def _check_memory(fitted: Choices, checkpoint: "Checkpoint", machine: Machine, measure: bool) -> Iterator[Finding]:
    from v41.checks.doctor.host import check_plan, check_ram
    from v41.checks.doctor.kv_pool import check_kv_pool
    from v41.cli.bench.reference_box import GPUS
    from v41.cli.fitting import fit_to_checkpoint, plan_memory

    subject = "the release" if fitted["model"].value is None else checkpoint.path.name
    if machine.gpu_bytes is not None and not _has_cards():
        subject += f" (if the cards were {GPUS})"
    try:
        plan = plan_memory(fit_to_checkpoint(fitted, checkpoint), checkpoint, machine)
    except InputError as error:
        yield failed("plan", str(error), "`v41 serve` would refuse these settings; change them")
        return
    yield check_plan(plan, subject)
    yield from check_ram(plan)
    if measure and machine.gpu_bytes is not None and _has_cards():
        yield check_kv_pool(list(islice(cycle(find_gpus().uuids), len(plan.ranks))), plan.pool.nbytes)


def _print(finding: Finding) -> None:
    console = Console()
    status = Text(f"{finding.status:{_STATUS_WIDTH}}", style=_STYLES.get(finding.status, "dim"))
    lines = [finding.detail, *([f"Remedy: {finding.remedy}."] if finding.remedy else [])]
    if not console.is_terminal:  # unwrapped, for grep
        indent = "\n" + " " * (_STATUS_WIDTH + _CHECK_WIDTH + 4)
        print(f"{status.plain}  {finding.check:{_CHECK_WIDTH}}  {indent.join(lines)}", flush=True)
        return
    row = Table.grid(padding=(0, 2))
    row.add_column(min_width=_STATUS_WIDTH, no_wrap=True)
    row.add_column(min_width=_CHECK_WIDTH, no_wrap=True)
    row.add_column(overflow="fold")
    row.add_row(status, Text(finding.check), Text("\n".join(lines)))
    console.print(row)
