"""Short-lived servers that offload experts, and what was seen of them."""

from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tests.plugin.server.harness import READY, launched
from tests.plugin.server.logprobs import generate, prompt_rows, uncached
from v41.memory.experts.profile import profile_path, save_profile
from v41.memory.experts.slots import largest_offload
from v41.settings.switches import variable_name

SCORED_PROMPT = "p130"
REPLIES = {"p1": 8, "p333": 6, "p7": 6}  # few tokens, as a step is slow when ranks share a card
DECODE_STEPS = sum(REPLIES.values()) + 1  # a prompt's last token is a decode step too, also the scored prompt's

SWEEPING = {"routed_prefill_max": 0}
# The sizes are chosen to act on chunks this short: long passes sweep, and their last few tokens stage by route.
FLIPPED = {
    "hc_window": 16,
    "empty_cache_tokens": 1,
    "stage_ring": 0,
    "stage_slots": 1,
    "engram_readers": 1,
    "act_programs": 3,
    "routed_prefill_max": 40,
    "lend_workspace": 0,
}


@dataclass(frozen=True)
class Run:
    rows: np.ndarray
    first_metrics: dict[str, float]
    metrics: dict[str, float]
    log: str
    status: int
    profile: Path
    trace: Path


def observed_rows(server, goldens):
    """The rows of replies before and after a scored prompt, so each kind of pass inherits the other's placement."""
    replies = [
        generate(server, goldens[name]["tokens"].tolist(), count, **uncached())[1] for name, count in REPLIES.items()
    ]
    scored = prompt_rows(server, goldens[SCORED_PROMPT]["tokens"].tolist())
    return np.concatenate([*replies, scored], dtype=np.float32)


def run_offloaded(names, flags, environment, geometry, goldens, folder):
    """Boots the named servers side by side. "some" finds a damaged expert profile, and "most" a sound one."""
    variants = {"some": (0.4, 0, SWEEPING), "most": (largest_offload(geometry), "0.05MiB", FLIPPED)}
    profiles = {name: profile_path(folder / name, geometry) for name in variants}
    for path in profiles.values():
        save_profile(path, np.random.default_rng(0).random((geometry.layers, geometry.experts)))
    profiles["some"].write_bytes(profiles["some"].read_bytes()[:-1])

    with ExitStack() as stack:
        servers = {}
        for name in names:
            offload, engram_ram, switches = variants[name]
            own = "--offload", offload, "--state-dir", folder / name, "--record-trace", folder / name / "trace"
            own += "--engram-ram", engram_ram  # none of the table, and a part
            env = environment | {variable_name(switch): str(value) for switch, value in switches.items()}
            servers[name] = stack.enter_context(launched(*flags, *own, env=env))
        seen = {}
        for name, server in servers.items():
            server.wait_for_log(READY)
            first_metrics = server.metrics()
            seen[name] = observed_rows(server, goldens), first_metrics, server.metrics()
            profiles[name].unlink()  # saves after a request are throttled, so it is the stop that writes it again
            server.complete([0], max_tokens=1)
            server.process.terminate()
        statuses = {name: server.wait_for_exit() for name, server in servers.items()}
        return {
            name: Run(*seen[name], server.log, statuses[name], profiles[name], folder / name / "trace")
            for name, server in servers.items()
        }
