import json


def test_json_stays_clean_beside_a_warning(v41, monkeypatch):
    monkeypatch.setenv("VLLM_V41_CUDA_GRAPHS", "off")
    monkeypatch.setenv("VLLM_V41_TYPO", "1")
    result = v41("switches", "--json")
    found = {name: (row["value"], row["origin"]) for name, row in json.loads(result.stdout)["switches"].items()}
    assert found["VLLM_V41_CUDA_GRAPHS"] == (False, "environment")
    assert found["VLLM_V41_DECODER_SKIP"] == (True, "default")
    assert "VLLM_V41_TYPO is not a switch" in result.stderr


def test_the_table_points_at_the_config_line(v41, tmp_path):
    config = tmp_path / "[bold].yaml"
    config.write_text("switches:\n  decoder_skip: 0")
    (row,) = [line for line in v41("switches", "--config", config).stdout.splitlines() if "DECODER_SKIP" in line]
    assert row.split()[:3] == ["VLLM_V41_DECODER_SKIP", "off", "config"]
    assert f"{config}, line 2" in row


def test_the_reference_page_is_current(v41, pytestconfig):
    page = (pytestconfig.rootpath / "docs/switches.md").read_text()
    assert page == v41("switches", "--markdown").stdout, "run: v41 switches --markdown > docs/switches.md"
