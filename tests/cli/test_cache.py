"""`v41 cache`. tests/plugin/server/test_stored_conversations.py runs it beside a server."""

import json
import shutil

from tests.data_files import STORED_V1_DIR


def test_an_empty_state_folder_is_not_made(v41, tmp_path):
    for command, said in (("list", "No conversation is stored"), ("clear", "in 0 files")):
        result = v41("cache", command, "--state-dir", tmp_path / "absent")
        assert (result.returncode, said in result.stdout) == (0, True)
    assert list(tmp_path.iterdir()) == []


def test_all_that_holds_text_is_listed_and_cleared_and_nothing_else(v41, tmp_path):
    state = tmp_path / "state"
    (tmp_path / "config.yaml").write_text("state_dir: state")
    for folder in (state, state / "demo"):
        shutil.copytree(STORED_V1_DIR, folder / "snapshots")
    kept = {state / "hot-experts-a.safetensors", state / "snapshots/notes.txt"}
    for path in (*kept, state / "spellings-v1.txt", state / "snapshots/.a.kv.0.part", state / "snapshots/bad.kv"):
        path.write_text("text")
    groups = json.loads(v41("cache", "list", "--json", "--config", tmp_path / "config.yaml").stdout)["groups"]
    found = [(each["folder"], each["files"], [row["tokens"] for row in each["conversations"]]) for each in groups]
    ours, demos = str(state / "snapshots"), str(state / "demo/snapshots")
    assert found == [(ours, 4, [300]), (ours, 1, []), (demos, 4, [300])]
    assert json.loads(v41("cache", "clear", "--json", "--state-dir", state).stdout)["files"] == 11
    assert {path for path in state.rglob("*") if path.is_file()} == kept
