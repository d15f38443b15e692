"""The engine's counters on /metrics. Each rank's process has its own, and Prometheus's collector adds them up."""

from collections.abc import Mapping

from prometheus_client import Counter

# Every rank chooses the same experts and rows, so a sum would count each of them several times.
_OF_RANK_0 = {
    "token_layers": "Pairs of a token and a layer that were computed in full.",
    "images_encoded": "Images that went through the vision tower, on any rank.",
    "expert_hits": "Experts that a decode step routed to and found on the GPU.",
    "expert_misses": "Experts that a decode step had to fetch from RAM.",
    "expert_write_backs": "Experts copied from the GPU to RAM, so that they can be evicted.",
    "expert_swaps": "Misses that traded places with the evicted expert, as RAM had no free slot.",
    "expert_admissions": "Experts put on the GPU because the end of a prompt routed to them.",
    "expert_host_seconds": "Seconds of the expert store's work on the host before and after rounds.",
    "kv_hits": "Global rows that a decode step selected and found on the GPU.",
    "kv_misses": "Global rows that a decode step had to fetch from the host pool.",
    "kv_mirrored_bytes": "Bytes of new global rows copied to the host pool.",
    "prefill_engram_wait_seconds": "Seconds in which a prefill waited for Engram rows from the disk.",
    "rounds": "Decode rounds.",
    "rounds_discarded": "Rounds that were launched ahead of vLLM's step, and then not wanted.",
    "round_seconds": "Seconds from launching a round's graph until it had finished.",
    "round_engram_wait_seconds": "Seconds of those in which the graph waited for Engram rows from the disk.",
    "round_gaps": "Gaps between two rounds of one reply.",
    "round_gap_seconds": "Seconds in those gaps: the GPU's idle time between two graphs.",
    "round_gap_ranks_seconds": "Seconds of those gaps spent waiting for the other ranks' tokens.",
    "round_gap_scheduling_seconds": "Seconds of those gaps spent waiting for vLLM's next step.",
}
_OF_ALL_RANKS = {
    "expert_loaded_bytes": "Bytes of experts copied from RAM into the GPUs' slots.",
    "expert_written_bytes": "Bytes of experts copied from the GPUs to RAM.",
    "staged_bytes": "Bytes of experts that prefills copied through the staging ring.",
    "lane_replies": "Replies of the lane to a layer that missed.",
    "lane_seconds": "Seconds that the lane took for those replies.",
    "lane_wait_seconds": "Seconds that the GPUs waited for those replies.",
    "lane_copy_seconds": "Seconds that the GPUs then took to copy the missing experts.",
    "kv_loaded_bytes": "Bytes of global rows copied from the host pool to the GPUs.",
    "transfer_inward_bytes": "Bytes that the transfer engine copied to the GPUs.",
    "transfer_inward_seconds": "Seconds that those copies took.",
    "transfer_outward_bytes": "Bytes that the transfer engine copied from the GPUs.",
    "transfer_outward_seconds": "Seconds that those copies took.",
    "engram_reads": "Reads of the Engram file.",
    "engram_cache_hits": "Engram rows found in RAM: in the row cache, or in the part of the table that is held there.",
}


class Metrics:
    def __init__(self, rank: int) -> None:
        meanings = {name: f"{meaning} Summed over the ranks." for name, meaning in _OF_ALL_RANKS.items()}
        if rank == 0:
            meanings |= {name: f"{meaning} Rank 0's count." for name, meaning in _OF_RANK_0.items()}
        self._counters = {name: Counter(f"v41_{name}", meaning) for name, meaning in meanings.items()}
        self._published = dict.fromkeys(meanings, 0.0)

    def publish(self, totals: Mapping[str, float]) -> None:
        for name, counter in self._counters.items():
            # Some times come from the device's clock, which can be set back. A counter raises if it is to fall.
            if (gain := totals[name] - self._published[name]) > 0:
                counter.inc(gain)
        self._published = dict(totals)
