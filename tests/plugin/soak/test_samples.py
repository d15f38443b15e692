"""The soak's judge sees each kind of leak, also in a child, and lets a cache fill while the server warms up."""

import os
import subprocess
import sys

from tests.plugin.soak.samples import SPARE_BYTES, SPARE_THREADS, Sample, growth, take_sample

LEAKER = f"""
import os, threading
print(flush=True)
input()
held = b"x" * {2 * SPARE_BYTES}, os.pipe()
for _ in range({SPARE_THREADS + 1}):
    threading.Thread(target=threading.Event().wait, daemon=True).start()
print(flush=True)
input()
"""


def test_a_childs_leaks_are_seen():
    command = ["sh", "-c", '"$0" -c "$1"; exit', sys.executable, LEAKER]
    samples = []
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as shell:
        for requests in (50, 100):
            shell.stdout.readline()
            samples.append(take_sample(requests, shell.pid))
            os.write(shell.stdin.fileno(), b"\n")
    grown = [line.split(maxsplit=3)[-1] for line in growth(samples, clients=1)]
    assert grown == ["bytes of memory", "threads", "file descriptors"]


def test_growth_counts_only_after_the_warm_up():
    def on_gpu(*sizes):
        return [Sample(10 * number, (0,), 1, 1, size) for number, size in enumerate(sizes, 1)]

    assert growth(on_gpu(1, 2, 2, 2), clients=1) == []
    assert growth(on_gpu(1, 2, 2, 3), clients=1) == ["2 to 3 bytes of GPU memory"]
