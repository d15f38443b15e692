"""What a worker keeps on disk, and what it does when the disk lets it down."""

import errno
import resource
import signal
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import pytest

from v41.checkpoint.synth import RELEASE, TINY
from v41.memory.experts.profile import SAVE_INTERVAL_SECONDS, ProfileSaver, profile_path, read_profile, save_profile
from v41.memory.experts.trace import TraceRecorder, read_trace


@pytest.fixture
def worker(tmp_path):
    """Serves requests that each leave every score at a given value."""
    path = profile_path(tmp_path / "state", TINY)
    worker = SimpleNamespace(path=path, now=0, score=0)
    worker.saver = ProfileSaver(path, lambda: np.full((TINY.layers, TINY.experts), worker.score), lambda: worker.now)

    def serve(score):
        worker.saver.request_started()
        worker.score = score
        worker.saver.request_ended()

    worker.serve = serve
    worker.saved = lambda: read_profile(path, TINY, quiet=True).max()
    return worker


@contextmanager
def files_limited_to(size):
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
        signal.signal(signal.SIGXFSZ, handler)


def test_the_demo_and_the_release_have_profiles_of_their_own(tmp_path):
    assert profile_path(tmp_path, TINY) != profile_path(tmp_path, RELEASE)


def test_saves_are_throttled_and_a_stop_saves_the_rest(worker):
    worker.serve(1)
    worker.now = SAVE_INTERVAL_SECONDS - 1
    worker.serve(2)
    assert worker.saved() == 1
    worker.now = SAVE_INTERVAL_SECONDS
    worker.serve(3)
    worker.serve(4)
    assert worker.saved() == 3
    worker.saver.save()
    assert worker.saved() == 4


def test_a_server_that_served_nothing_writes_nothing(worker):
    worker.saver.save()
    assert not worker.path.parent.exists()


def test_a_full_disk_gets_one_warning_and_keeps_the_old_profile(worker, caplog, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    worker.serve(1)
    with monkeypatch.context() as disk:
        disk.setattr("os.fsync", full)
        for score in (2, 3):
            worker.now += SAVE_INTERVAL_SECONDS
            worker.serve(score)
    (warning,) = caplog.messages
    assert "No space left" in warning
    assert (worker.saved(), list(worker.path.parent.iterdir())) == (1, [worker.path])
    worker.saver.save()
    assert worker.saved() == 3


def test_a_state_dir_that_cannot_be_made_fails_nothing(worker, caplog):
    worker.path.parent.touch()
    assert read_profile(worker.path, TINY, quiet=False) is None
    worker.serve(1)
    assert "Cannot save the hot-expert profile" in caplog.text


@pytest.mark.parametrize(
    ("spoil", "reason"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:-1]), "damaged"),
        (lambda path: save_profile(path, np.ones((RELEASE.layers, RELEASE.experts))), "another model's"),
    ],
)
def test_a_useless_profile_is_skipped_with_a_warning(worker, caplog, spoil, reason):
    worker.serve(1)
    spoil(worker.path)
    assert read_profile(worker.path, TINY, quiet=False) is None
    (record,) = caplog.records
    assert record.levelname == "WARNING"
    assert reason in record.getMessage()


def test_a_full_disk_ends_the_trace_and_leaves_it_readable(tmp_path, monkeypatch):
    warnings = []  # not pytest's capture, whose file the limit would also hit
    monkeypatch.setattr(
        "v41.memory.experts.trace.logger", SimpleNamespace(warning=lambda *parts: warnings.append(parts))
    )
    path = tmp_path / "trace"
    picks = np.zeros((TINY.layers, 1, TINY.experts_per_token), dtype=np.int32)
    recorder = TraceRecorder(path, TINY)
    recorder.round(picks)
    with files_limited_to(path.stat().st_size + 1):
        recorder.round(picks)
    recorder.prompt(1, picks)
    recorder.close()
    trace = read_trace(path)
    assert (len(trace.events), trace.cut_short, len(warnings)) == (1, True, 1)
