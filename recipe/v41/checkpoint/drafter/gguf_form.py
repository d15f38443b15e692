"""The drafter as one GGUF file."""

from dataclasses import replace
from pathlib import Path

from gguf import Keys

from v41.checkpoint import geometry_keys
from v41.checkpoint.drafter.description import Description
from v41.checkpoint.drafter.geometry import MARKOV_HEAD, DrafterGeometry, stages_for
from v41.checkpoint.geometry import Geometry
from v41.checkpoint.header import TensorInfo, read_header
from v41.checkpoint.metadata import ARCHITECTURE as MODEL_ARCHITECTURE
from v41.errors import InputError

ARCHITECTURE = "dflash"
SINGLE_PASS_KEY = f"{ARCHITECTURE}.hyper_connection.single_pass"
STAGES_KEY = f"{ARCHITECTURE}.block_count"
EXPERTS_KEY = f"{ARCHITECTURE}.expert_count"
EXPERTS_PER_TOKEN_KEY = f"{ARCHITECTURE}.expert_used_count"
BLOCK_KEY = f"{ARCHITECTURE}.block_size"
TAPS_KEY = f"{ARCHITECTURE}.target_layers"
NOISE_KEY = Keys.Tokenizer.MASK_ID

_MOST_EXPERTS = 1024
_SHARED_FIELDS = (
    "hidden_size heads head_dim query_rank output_groups output_rank window rope_dim rope_theta norm_eps "
    "sinkhorn_iterations mixing_eps expert_width routed_scale"
)


def shared_values(model: Geometry) -> dict[str, float]:
    """The header keys whose values a drafter shares with its model, and those values."""
    keys = geometry_keys.INTEGER_KEYS | geometry_keys.FLOAT_KEYS
    return {f"{ARCHITECTURE}.{keys[name]}": getattr(model, name) for name in _SHARED_FIELDS.split()}


def open_gguf(path: Path, model: Geometry) -> tuple[DrafterGeometry, dict[str, TensorInfo]]:
    header = read_header(path)
    architecture = header.metadata.get(Keys.General.ARCHITECTURE)
    if architecture != ARCHITECTURE:
        what = "the model itself, not its drafter" if architecture == MODEL_ARCHITECTURE else "not a DSpark drafter"
        raise InputError(f"{path} is {what}: its architecture is {architecture!r}, and v41 needs {ARCHITECTURE!r}")
    if header.metadata.get(SINGLE_PASS_KEY) is not True:
        raise InputError(f"{path} is the drafter of another model: DeepSeek-V4.1's has {SINGLE_PASS_KEY} set")
    header.check_extents()
    if MARKOV_HEAD not in header.tensors:
        raise InputError(f"{path} lacks {MARKOV_HEAD}")

    described = Description(path, header.metadata)
    limits = {f"{ARCHITECTURE}.{key}": model.swiglu_limit for key in geometry_keys.CLAMP_KEYS}
    described.check_fit(shared_values(model) | limits)
    experts = described.integer(EXPERTS_KEY, 1, _MOST_EXPERTS)
    geometry = DrafterGeometry(
        stages=stages_for(
            model,
            described.integer(STAGES_KEY, 1, len(header.tensors)),
            experts,
            described.integer(EXPERTS_PER_TOKEN_KEY, 1, experts),
        ),
        block=described.block(BLOCK_KEY),
        noise_token=described.token(NOISE_KEY, model),
        tap_layers=described.layers(TAPS_KEY, model),
        markov_rank=header.tensors[MARKOV_HEAD].shape[-1],
    )
    return geometry, {name: _with_groups_joined(tensor) for name, tensor in header.tensors.items()}


def _with_groups_joined(tensor: TensorInfo) -> TensorInfo:
    if tensor.name.endswith(".attn_output_a.weight") and len(tensor.shape) == 3:
        groups, rank, columns = tensor.shape
        return replace(tensor, shape=(groups * rank, columns))
    return tensor
