"""The status of a busy server, whose clients have given their requests awkward names."""

from v41.plugin.common.status import (
    CacheStatus,
    DrafterStatus,
    ExpertStatus,
    RequestRecord,
    ServerDescription,
    Status,
    WaitingRequest,
)
from v41.plugin.common.throughput import Throughput

MARKUP = "<img src=x>[b]\x1b\n"


def busy_status():
    throughput = Throughput()
    throughput.count(60_000, 3_000, 940, 1000)
    timed = {"prompt_tokens": 900, "cached_tokens": 800, "prefill_seconds": 0.5, "decode_seconds": 2}
    sizes = {"ram_bytes": 1 << 30, "ram_limit_bytes": 8 << 30, "disk_bytes": 0, "disk_limit_bytes": 0}
    return Status(
        state="prefill",
        server=ServerDescription(model="a-model", weights=MARKUP, full_size=True, hardware="4 made-up cards"),
        running_requests=[
            RequestRecord(id="reader", prompt_tokens=131_072, cached_tokens=1_000, computed_tokens=32_768),
            RequestRecord(id=MARKUP, reply_tokens=101, **timed),
        ],
        queued=3,
        waiting_requests=[
            WaitingRequest(id="waiter", prompt_tokens=5_000, queue_seconds=7),
            WaitingRequest(queue_seconds=0),
        ],
        throughput=throughput,
        prefix_cache=CacheStatus(**sizes, conversation_count=0, conversations=[], hit_rate=0.75),
        experts=ExpertStatus(resident_fraction=0.846, hit_rate=0.981),
        drafter=DrafterStatus(acceptance=None, tokens_per_round=None),
        recent_requests=[RequestRecord(id=MARKUP, reply_tokens=61, queue_seconds=0.25, end="stop", **timed)],
    )


BUSY_WORDS = (
    *("a-model", "4 made-up cards", "98.1%", "84.6% resident", "75.0%", "1.0 of 8.0 GiB", "peak 50.0", "peak 1,000"),
    *("reading: 32,768 of 131,072 tokens, 1,000 cached", "writing: 101 tokens, 50.0 a second", "5,000 tokens, for 7 s"),
    *("1 more", "0.75", "30.0", "<img src=x>[b]"),
)
"""What both the page and the terminal must show of it."""
