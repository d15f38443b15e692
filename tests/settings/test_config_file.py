from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from v41.errors import InputError
from v41.settings.choices import SETTING_NAMES, SWITCH_NAMES, gather


def values(path):
    return {name: choice.value for name, choice in gather({}, path).items() if choice.origin == "config"}


@pytest.mark.parametrize(
    ("mark", "encoding"), [("", "utf-8"), ("\ufeff", "utf-8"), ("\ufeff", "utf-16-le"), ("\ufeff", "utf-16-be")]
)
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_encodings_and_line_ends(config, mark, encoding, newline):
    text = newline.join(["version: 1", "served-model-name: café", "Max_Model_Len: 512K", "thinking: True", ""])
    expected = {"served_model_name": "café", "max_model_len": 524_288, "thinking": True}
    assert values(config((mark + text).encode(encoding))) == expected


@pytest.mark.parametrize("key", ["decoder_skip", "decoder-skip", "DECODER_SKIP", "VLLM_V41_DECODER_SKIP"])
def test_spellings_of_a_switch(config, key):
    assert values(config(f"switches:\n  {key}: Off")) == {"decoder_skip": False}


@pytest.mark.parametrize("text", ["", "# nothing\n", "---\n", "port:\nswitches:\n", "model: null"])
def test_what_is_left_empty_is_unset(config, text):
    assert values(config(text)) == {}


def test_text_that_looks_like_a_number_stays_as_written(config):
    found = values(config("api_key: 0123\nserved_model_name: 4.10"))
    assert (found["api_key"].get_secret_value(), found["served_model_name"]) == ("0123", "4.10")


def test_the_model_may_have_several_names(config):
    assert values(config("served_model_name: [a, 4.10]")) == {"served_model_name": ("a", "4.10")}


@pytest.mark.parametrize(("text", "size"), [("54GiB", 54 * 2**30), ("54 GB", 54 * 10**9), ("54g", 54 * 2**30)])
def test_sizes(config, text, size):
    assert values(config(f"cache-ram: {text}")) == {"cache_ram": size}


def test_model_paths(config, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", "/home/someone")
    monkeypatch.chdir(tmp_path.parent)
    assert values(config("model: ~/my models"))["model"] == Path("/home/someone/my models")
    assert values(config("model: /models"))["model"] == Path("/models")
    assert values(config("model: beside").relative_to(tmp_path.parent))["model"] == tmp_path / "beside"


@pytest.mark.parametrize("text", ["[--root-path, /a b, --max-log-len, 10]", "--root-path '/a b' --max-log-len 10"])
def test_vllm_args_as_a_list_or_a_line(config, text):
    assert values(config(f"vllm_args: {text}"))["vllm_args"] == ("--root-path", "/a b", "--max-log-len", "10")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("port: 1\nmax_len: 5", "line 2: max_len is not a setting; the nearest is max_model_len"),
        ("switches:\n  cuda_graph: 0", "line 2: cuda_graph is not a switch; the nearest is cuda_graphs"),
        ("cuda_graphs: 0", "cuda_graphs is a switch; put it under `switches:`"),
        ("switches:\n  cuda_graphs: maybe", "cuda_graphs is 'maybe'; it must be one of 1, on, true, yes or"),
        ("future_key: 1\nversion: 2", "version is '2'; this v41 reads version 1"),
        ("max-model-len: 1\nmax_model_len: 2", "line 2: max_model_len is set twice"),
        ("port:8000", "with a space after each colon"),
        ("switches: [a]", "switches must hold `key: value` lines"),
        ("port: [1, 2]", "port must be a single value"),
        ("port: &loop [*loop]", "port must be a single value"),
        ("vllm_args: [--allowed-origins, [a]]", "put quotes round one that is JSON"),
        ('vllm_args: --root-path "/a', "whose quotes are closed"),
        ("[a]: 1", "a key must be a name"),
        ("switches:\n\tcuda_graphs: 0", "line 2: not valid YAML"),
        ("switches:\n\tcuda_graphs: 0", "Line 2 has a tab; use spaces"),
        ("port:\xa01\nphase: 2", "Line 1 has a no-break space"),
        ("```yaml\nport: 1\n```", "Line 1 is a Markdown fence"),
        ("host: a\x07", "a control character"),
        ('host: "\\UFFFFFFFF"', "a bad escape"),
        ('model: "\\ud800"', "a path that this locale can spell"),
        ("host: café".encode("latin-1"), "save it as UTF-8"),
        ("port: 1".encode("utf-16-le"), "save it as UTF-8"),
        ("```yaml\nport: 1\n```".encode("utf-16"), "Line 1 is a Markdown fence"),
        pytest.param("- " * 5000, "nests too deeply", id="deep"),
        pytest.param(b"GGUF" + bytes(2**20), "is not a config file", id="checkpoint"),
    ],
)
def test_refusals_name_the_file_and_the_cause(config, content, message):
    with pytest.raises(InputError) as refusal:
        gather({}, config(content))
    assert "my config.yaml" in str(refusal.value)
    assert message in str(refusal.value)


def test_a_missing_file_or_a_folder(tmp_path):
    with pytest.raises(InputError, match=r"absent\.yaml: No such file"):
        gather({}, tmp_path / "absent.yaml")
    with pytest.raises(InputError, match="Is a directory"):
        gather({}, tmp_path)


@pytest.mark.parametrize(
    "line",
    [
        "api_key: hunter2 x",
        'api_key: "hunter2',
        "api_key: hunter2: x",
        "api_key: *hunter2",
        "api_key:hunter2",
        "api_key: !hunter2",
        "api_key: &hunter2",
        "api_key: #hunter2",
    ],
)
def test_a_mistyped_key_is_refused_without_being_shown(config, line):
    with pytest.raises(InputError) as refusal:
        gather({}, config(line))
    assert "hunter2" not in str(refusal.value)


_LINES = st.tuples(
    st.sampled_from(["", "  ", "- "]),
    st.sampled_from([*SETTING_NAMES, *SWITCH_NAMES, "switches", "version", "<<"]),
    st.text("[]{}&*!|>'\"\\~,:#-0159Kax \n", max_size=8) | st.text(max_size=4),
).map(lambda parts: "{}{}: {}".format(*parts))


@given(st.lists(_LINES, max_size=3).map("\n".join) | st.binary(max_size=20))
@settings(max_examples=150, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck))
def test_any_file_is_read_or_refused_with_a_message(config, content):
    with suppress(InputError):
        gather({}, config(content))
