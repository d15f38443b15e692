"""Decides where a server keeps its conversations, and which of the stored ones are its own."""

import logging
from contextlib import suppress

from v41.checkpoint.drafter.files import DrafterFiles
from v41.checkpoint.files import Checkpoint
from v41.checkpoint.fingerprint import fingerprint
from v41.checkpoint.hashes import known_damage
from v41.checkpoint.pocket import POCKET_FOLDER
from v41.engine.plan.planner import Plan
from v41.engine.prefix.disk import DiskOptions
from v41.engine.prefix.folder import SNAPSHOTS, move_files
from v41.engine.prefix.identity import RESULTS_VERSION, SUSPECT_SWITCHES, Maker, unrecorded_identity
from v41.plugin.common.worker_config import CacheConfig
from v41.settings.environment import variable
from v41.settings.paths import DEMO_FOLDER
from v41.settings.serve import ServeSettings
from v41.settings.switches import variable_name

logger = logging.getLogger(__name__)

_USER = "<｜User｜>"


def cache_config(
    settings: ServeSettings, plan: Plan, checkpoint: Checkpoint, drafter: DrafterFiles | None, is_writable: bool
) -> CacheConfig | None:
    """`is_writable` is said of the state folder."""
    if not settings.switches.session_prefix:
        return None
    tokens = checkpoint.vocabulary.tokens
    user_token = tokens.index(_USER) if _USER in tokens else None
    if not (is_writable and settings.cache_disk):
        return CacheConfig(geometry=checkpoint.geometry, user_token=user_token, disk=None)
    folder, unrecorded = settings.state_dir / SNAPSHOTS, unrecorded_identity(checkpoint.files, plan.pool)
    if unrecorded and settings.model == POCKET_FOLDER and settings.state_dir.name == DEMO_FOLDER:
        with suppress(OSError):  # they then stay where the first release's demo put them
            move_files(unrecorded, settings.state_dir.parent / SNAPSHOTS, folder)
    logger.info("Conversations are kept in %s. --cache-disk 0 turns that off.", folder)
    disk = DiskOptions(folder, settings.cache_disk, maker_of(settings, plan, checkpoint, drafter), unrecorded)
    return CacheConfig(geometry=checkpoint.geometry, user_token=user_token, disk=disk)


def maker_of(settings: ServeSettings, plan: Plan, checkpoint: Checkpoint, drafter: DrafterFiles | None) -> Maker:
    turned_off = [variable_name(name) for name in SUSPECT_SWITCHES if not getattr(settings.switches, name)]
    if variable("NCCL_P2P_DISABLE") not in (None, "0"):
        turned_off.append("NCCL_P2P")
    if settings.one_at_a_time:
        turned_off.append("batching")
    return Maker(
        name=checkpoint.path.name,
        model=fingerprint(checkpoint.files),
        drafter=None if drafter is None else drafter.identity,
        kv_layout=plan.pool.signature,
        device=settings.device,
        tp=settings.tp,
        offloads=plan.offload > 0,  # not how much, which follows from the memory that happens to be free
        turned_off=tuple(sorted(turned_off)),
        results_version=RESULTS_VERSION,
        damage=known_damage([*checkpoint.files, *(drafter.files if drafter else ())]),
    )
