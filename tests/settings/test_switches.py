import types

import pytest
from pydantic import ValidationError

from v41.errors import InputError
from v41.settings.switches import Switches, env_readers, warn_of_unknown_variables


def lazy_envs():
    """A module that reads its attributes as `vllm.envs` does."""
    envs = types.ModuleType("envs")
    envs.__getattr__ = lambda name: env_readers()[name]()
    return envs


def test_unset_switches_read_as_their_defaults():
    assert Switches.from_envs(lazy_envs()) == Switches(decoder_skip=True, cuda_graphs=True)


@pytest.mark.parametrize("name", ["decoder_skip", "cuda_graphs"])
def test_workers_read_what_the_launcher_exports(monkeypatch, name):
    chosen = Switches(**{name: False})
    for variable, value in chosen.to_environ().items():
        monkeypatch.setenv(variable, value)
    assert Switches.from_envs(lazy_envs()) == chosen != Switches()


def test_a_bad_value_is_refused(monkeypatch):
    monkeypatch.setenv("VLLM_V41_DECODER_SKIP", "2")
    with pytest.raises(InputError, match="VLLM_V41_DECODER_SKIP is '2'; it must be one of 1, on"):
        Switches.from_envs(lazy_envs())


def test_only_unknown_variables_get_a_warning(monkeypatch, caplog):
    monkeypatch.setenv("VLLM_V41_CUDA_GRAPHS", "0")
    monkeypatch.setenv("VLLM_V41_DECODE_SKIP", "0")
    warn_of_unknown_variables()
    assert caplog.messages == [
        "VLLM_V41_DECODE_SKIP is not a switch and has no effect; the nearest is VLLM_V41_DECODER_SKIP"
    ]


def test_switches_are_frozen():
    with pytest.raises(ValidationError):
        Switches().cuda_graphs = False
