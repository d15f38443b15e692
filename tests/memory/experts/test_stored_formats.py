"""The hot-expert profile and the routing trace. The fixtures are version 1 files: never write them again."""

from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

from v41.memory.experts.profile import ProfileError, load_profile, save_profile
from v41.memory.experts.trace import Prompt, Round, TraceError, TraceWriter, read_trace

FIXTURES = Path(__file__).parent / "fixtures"
PROFILE, TRACE = FIXTURES / "profile-v1.safetensors", FIXTURES / "routing-v1.trace"

SCORES = np.array([[0, 1.5, 2], [7, 0.25, 3]], dtype=np.float32)
SHAPE = 2, 300, 2
EVENTS = [
    Prompt(70_000, [np.array([[1, 299], [4, 1]]), np.empty((0, 2), dtype=int)]),
    Round(np.array([[[0, 1]], [[256, 3]]])),
    Round(np.arange(12).reshape(2, 3, 2)),
]


def write_events(writer, events):
    for event in events:
        writer.round(event.picks) if isinstance(event, Round) else writer.prompt(event.tokens, event.tail)


def plain(events):
    return [e.picks.tolist() if isinstance(e, Round) else (e.tokens, [t.tolist() for t in e.tail]) for e in events]


def with_a_flipped_bit(original, copy):
    content = original.read_bytes()
    for at in range(len(content)):
        copy.write_bytes(content[:at] + bytes([content[at] ^ 0x10]) + content[at + 1 :])
        yield copy


def test_a_version_1_profile_loads():
    np.testing.assert_array_equal(load_profile(PROFILE, 2, 3), SCORES)


def test_saving_replaces_a_profile_and_leaves_nothing_else(tmp_path):
    path = tmp_path / "state" / "profile"
    save_profile(path, SCORES)
    save_profile(path, SCORES.T)
    with pytest.raises(ValueError, match="finite"):
        save_profile(path, SCORES * np.nan)
    np.testing.assert_array_equal(load_profile(path, 3, 2), SCORES.T)
    assert list(path.parent.iterdir()) == [path]


def test_a_profile_with_any_byte_damaged_is_refused(tmp_path):
    for damaged in with_a_flipped_bit(PROFILE, tmp_path / "profile"):
        with pytest.raises(ProfileError):
            load_profile(damaged, 2, 3)


def test_other_files_are_not_taken_for_a_profile(tmp_path):
    save_file({"scores": SCORES}, tmp_path / "weights")
    save_file({"scores": SCORES}, tmp_path / "newer", {"format": "v41-expert-profile", "version": "2"})
    causes = {tmp_path / "weights": "not a v41", tmp_path / "newer": "version 2", tmp_path / "absent": "cannot read"}
    for path, cause in (causes | {TRACE: "not a v41", PROFILE: "another model"}).items():
        with pytest.raises(ProfileError, match=cause):
            load_profile(path, 3, 2)


def test_a_version_1_trace_loads():
    trace = read_trace(TRACE)
    assert (trace.layers, trace.experts, trace.experts_per_token, trace.cut_short) == (*SHAPE, False)
    assert plain(trace.events) == plain(EVENTS)


def test_a_trace_cut_anywhere_opens_up_to_its_last_whole_record(tmp_path):
    path, cut = tmp_path / "trace", tmp_path / "cut"
    writer = TraceWriter(path, *SHAPE)
    ends = [path.stat().st_size]
    for event in EVENTS:
        write_events(writer, [event])
        ends.append(path.stat().st_size)
    content = path.read_bytes()  # before closing, as after a kill
    writer.close()
    for length in range(ends[0], len(content) + 1):
        cut.write_bytes(content[:length])
        trace = read_trace(cut)
        assert plain(trace.events) == plain(EVENTS[: sum(end <= length for end in ends[1:])])
        assert trace.cut_short == (length not in ends)


def test_a_trace_with_any_byte_damaged_is_refused(tmp_path):
    for damaged in with_a_flipped_bit(TRACE, tmp_path / "trace"):
        with pytest.raises(TraceError):
            read_trace(damaged)


def test_other_files_are_neither_read_as_a_trace_nor_overwritten(tmp_path):
    notes = tmp_path / "notes"
    notes.write_text("something worth keeping")
    with pytest.raises(TraceError, match="not a v41 routing trace"):
        read_trace(notes)
    with pytest.raises(TraceError, match="not a routing trace"):
        TraceWriter(notes, *SHAPE)
    assert notes.read_text() == "something worth keeping"


@pytest.mark.parametrize("picks", [[[[0, 300]]] * 2, [[[0, -1]]] * 2, [[[0, 1]]] * 3, [[[0, 1, 2]]] * 2])
def test_picks_that_do_not_fit_the_model_are_not_written(tmp_path, picks):
    writer = TraceWriter(tmp_path / "trace", *SHAPE)
    with pytest.raises(ValueError):
        writer.round(np.array(picks))
    writer.close()
    assert not read_trace(tmp_path / "trace").events
