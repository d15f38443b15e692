"""The drafter as DeepSeek's own safetensors shards, with or without their config.json."""

import json
import re
from pathlib import Path
from typing import Any

from v41.checkpoint.drafter.description import Description
from v41.checkpoint.drafter.geometry import (
    BLOCK,
    EXPERTS_PER_TOKEN,
    MARKOV_HEAD,
    NOISE_TOKEN,
    PROJECTION,
    DrafterGeometry,
    stages_for,
)
from v41.checkpoint.drafter.official_tensors import SHARD_NAMES, OfficialTensors, official_name
from v41.checkpoint.drafter.shard_header import StoredTensor, read_shard_header
from v41.checkpoint.geometry import Geometry
from v41.checkpoint.header import TensorInfo
from v41.checkpoint.vocabulary import Vocabulary
from v41.errors import InputError

_STAGE = re.compile(r"mtp\.(\d{1,2})\.")
_NOISE_KEY = "dspark_noise_token_id"
_RELEASE_NOISE_TOKENS = {129_280: 128_799}  # by the size of the vocabulary


def holds_official_form(folder: Path) -> bool:
    """Whether `folder` has official shards. Other models have `mtp` tensors too, so it looks for DSpark's own."""
    return any(
        path.name in SHARD_NAMES or official_name(PROJECTION, 1) in _stage_tensors(path, required=False)
        for path in _shards(folder)
    )


def open_official(
    path: Path, model: Geometry, vocabulary: Vocabulary | None
) -> tuple[DrafterGeometry, dict[str, TensorInfo]]:
    """The geometry and the tensors of the official drafter at `path`, its folder or any shard in it."""
    folder = path if path.is_dir() else path.parent
    stored = _join_shards(folder, path)
    tensors = OfficialTensors(stored)
    stages = 1 + max(int(match[1]) for name in stored if (match := _STAGE.match(name)))
    taps = tensors.matrix_shape(official_name(PROJECTION, stages))[1] // model.hidden_size
    experts = tensors.matrix_shape(official_name("blk.0.ffn_gate_inp.weight", stages))[0]
    markov_rank = tensors.matrix_shape(official_name(MARKOV_HEAD, stages))[1]

    config = folder / "config.json"
    values = {
        "dspark_block_size": BLOCK,
        "dspark_num_experts_per_tok": EXPERTS_PER_TOKEN,
        "dspark_target_layer_ids": list(range(model.layers))[-max(taps, 1) :],
    } | _read_config(config)
    if _NOISE_KEY not in values:
        values[_NOISE_KEY] = _noise_token(config, model, vocabulary)
    described = Description(config if config.exists() else folder, values)
    described.check_fit(
        {
            "vocab_size": model.vocab_size,
            "hidden_size": model.hidden_size,
            "sliding_window": model.window,
            "rope_theta": model.rope_theta,
            "routed_scaling_factor": model.routed_scale,
            "swiglu_limit": model.swiglu_limit,
        }
    )
    geometry = DrafterGeometry(
        stages=stages_for(model, stages, experts, described.integer("dspark_num_experts_per_tok", 1, experts)),
        block=described.block("dspark_block_size"),
        noise_token=described.token(_NOISE_KEY, model),
        tap_layers=described.layers("dspark_target_layer_ids", model),
        markov_rank=markov_rank,
    )
    return geometry, tensors.of(geometry)


def _shards(folder: Path) -> list[Path]:
    return sorted(folder.glob("[!.]*.safetensors"))


def _join_shards(folder: Path, given: Path) -> dict[str, StoredTensor]:
    stored: dict[str, StoredTensor] = {}
    for path in _shards(folder):
        for name, tensor in _stage_tensors(path, required=path == given or path.name in SHARD_NAMES).items():
            if stored.setdefault(name, tensor) is not tensor:
                raise InputError(f"{name} is in both {stored[name].path} and {path}: keep one drafter in a folder")
    if not stored:
        raise InputError(f"{given} is not a DSpark drafter: no safetensors file in {folder} has an `mtp` tensor")
    return stored


def _stage_tensors(path: Path, required: bool) -> dict[str, StoredTensor]:
    """A shard's `mtp` tensors. Unless it is `required`, a bad shard is skipped: it may be of the main model."""
    try:
        return {name: tensor for name, tensor in read_shard_header(path).items() if _STAGE.match(name)}
    except InputError:
        if required:
            raise
        return {}


def _read_config(path: Path) -> dict[str, Any]:
    try:
        config = json.loads(path.read_bytes())
    except FileNotFoundError:
        return {}
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not JSON: {error}") from None
    values = config.get("text_config", config) if isinstance(config, dict) else None
    if not isinstance(values, dict):
        raise InputError(f"{path} is not a model's configuration: it holds no table of keys")
    return values


def _noise_token(config: Path, model: Geometry, vocabulary: Vocabulary | None) -> int:
    if vocabulary is not None and NOISE_TOKEN in vocabulary.tokens:
        return vocabulary.tokens.index(NOISE_TOKEN)
    if model.vocab_size not in _RELEASE_NOISE_TOKENS:
        raise InputError(f"the drafter's noise token is unknown: give it as {_NOISE_KEY} in {config}")
    return _RELEASE_NOISE_TOKENS[model.vocab_size]
