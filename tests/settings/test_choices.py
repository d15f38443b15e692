from pathlib import Path

import pytest

from v41.errors import InputError
from v41.settings.choices import gather, to_settings
from v41.settings.paths import resource_dir
from v41.settings.serve import PHASES, ServeSettings


def value_and_origin(choice):
    return choice.value, choice.origin


@pytest.mark.parametrize(
    ("phase", "length", "thinking"), [("2", 16_384, False), ("3", 524_288, True), (None, 524_288, True)]
)
def test_phases(phase, length, thinking):
    choices = gather({"phase": phase})
    assert value_and_origin(choices["max_model_len"]) == (length, "phase")
    assert value_and_origin(choices["thinking"]) == (thinking, "phase")
    assert value_and_origin(choices["chunk"]) == (8192, "default")
    assert choices["phase"].origin == ("flag" if phase else "default")


@pytest.mark.parametrize("phase", PHASES)
def test_a_phase_file_given_as_config_selects_its_phase(phase):
    assert gather({}, resource_dir("configs") / f"phase{phase}.yaml")["phase"].value == phase


def test_flag_beats_environment_beats_config(config, monkeypatch):
    path = config("api_key: from-config")

    def key(flag=None):
        choice = gather({"api_key": flag}, path)["api_key"]
        return choice.value.get_secret_value(), choice.origin

    monkeypatch.setenv("VLLM_API_KEY", "")
    assert key() == ("from-config", "config")
    monkeypatch.setenv("VLLM_API_KEY", "from-environment")
    assert key() == ("from-environment", "environment")
    assert key("from-flag") == ("from-flag", "flag")


def test_config_beats_the_phase_that_a_flag_chose(config):
    choices = gather({"phase": "2"}, config("phase: 3\nthinking: on"))
    assert value_and_origin(choices["thinking"]) == (True, "config")
    assert value_and_origin(choices["max_model_len"]) == (16_384, "phase")


def test_a_flag_that_is_off_still_overrides(config):
    assert gather({"thinking": False}, config("thinking: on"))["thinking"].value is False


def test_switches_come_from_the_environment_before_the_config(config, monkeypatch):
    monkeypatch.setenv("VLLM_V41_CUDA_GRAPHS", "1")
    choices = gather({}, config("switches:\n  cuda_graphs: off\n  decoder_skip: off"))
    assert value_and_origin(choices["cuda_graphs"]) == (True, "environment")
    assert value_and_origin(choices["decoder_skip"]) == (False, "config")


def test_a_phase_can_change_a_switch(tmp_path, monkeypatch):
    (tmp_path / "phase2.yaml").write_text("switches:\n  cuda_graphs: off")
    monkeypatch.setattr("v41.settings.choices.resource_dir", lambda name: tmp_path)
    assert value_and_origin(gather({"phase": "2"})["cuda_graphs"]) == (False, "phase")


@pytest.mark.parametrize("text", ["524288", "512K", "512k", "512 K", "524,288", "524_288", " 524288 "])
def test_spellings_of_a_number(text):
    assert gather({"max_model_len": text})["max_model_len"].value == 524_288


@pytest.mark.parametrize(
    ("name", "raw", "message"),
    [
        ("chunk", "16385", "--chunk is '16385'; it must be a whole number from 1 to 16,384"),
        ("chunk", "0", "from 1 to 16,384"),
        ("chunk", "1,5", "from 1 to 16,384"),
        ("chunk", "1.5K", "from 1 to 16,384"),
        ("tp", "-1", "--tp is '-1'; it must be a whole number from 1 up"),
        ("port", "65536", "from 1 to 65,535"),
        ("max_model_len", "9" * 5000, "--max-model-len is"),
        *(("offload", raw, "auto, or a fraction from 0 to 1") for raw in ("40", "1.5", "-0.1", "nan", "0,4", "101%")),
        ("phase", "1", "--phase is '1'; it must be one of 2, 3"),
        ("device", "gpu", "one of auto, cpu, cuda"),
        ("host", " ", "--host is ' '; it must be one line of text"),
        ("model", "", "--model is ''; it must be a path"),
        ("model", "~no-such-user/model", "a known user's home"),
        ("api_key", "", "--api-key is not usable"),
    ],
    ids=lambda value: value[:12],
)
def test_bad_values_are_refused_by_name(name, raw, message):
    with pytest.raises(InputError) as refusal:
        gather({name: raw})
    assert message in str(refusal.value)


@pytest.mark.parametrize(
    ("text", "share"), [("0.4", 0.4), (".4", 0.4), ("40 %", 0.4), ("83.3%", 0.833), ("0", 0), ("Auto", "auto")]
)
def test_spellings_of_an_offload(text, share):
    assert gather({"offload": text})["offload"].value == share


def test_a_bad_value_is_refused_even_when_overridden(config):
    with pytest.raises(InputError, match="line 1: port is 'eighty'"):
        gather({"port": "80"}, config("port: eighty"))


def test_settings_survive_json_and_leave_the_key_behind(config):
    flags = {"model": "/m", "device": "cpu", "tp": "2", "api_key": "hunter2", "vllm_args": ["--root-path", "/a b"]}
    flags |= {"offload": "0.4", "state_dir": "/state", "max_num_seqs": "2"}
    settings = to_settings(gather(flags, config("switches: {decoder_skip: 0}")))
    assert (settings.model, settings.tp, settings.switches.decoder_skip) == (Path("/m"), 2, False)
    assert settings.api_key.get_secret_value() == "hunter2"
    assert "hunter2" not in settings.model_dump_json() + repr(settings)
    restored = ServeSettings.model_validate_json(settings.model_dump_json())
    assert restored == settings.model_copy(update={"api_key": None})
