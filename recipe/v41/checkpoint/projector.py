"""The projector, which is the GGUF of the vision tower: finding it, checking it against the model, and its tensors."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
from gguf import GGMLQuantizationType, Keys
from numpy.typing import NDArray

from v41.checkpoint.catalog import Shape, check_shape, check_types, image_bias_shapes
from v41.checkpoint.files import Checkpoint
from v41.checkpoint.geometry import Geometry
from v41.checkpoint.header import Header, TensorInfo, read_header
from v41.checkpoint.metadata import as_written
from v41.checkpoint.published import BIAS_FILE
from v41.checkpoint.reader import SliceReader
from v41.checkpoint.slices import TensorSlice
from v41.checkpoint.synth.geometries import RELEASE
from v41.errors import InputError

IMAGE_TOKEN = "<｜deepseek_image｜>"
ROUTER_BIASES = "router_biases"
"""Our name for the router's bias at image positions, [layers, experts]. It is the backbone's, not the projector's."""

CHANNELS = 3
PATCH_PIXELS = 14  # a side
CELL_PATCHES = 3  # a side. A cell becomes one token
PATCH_VALUES = CHANNELS * PATCH_PIXELS**2
HEAD_DIM = 64

_PROJECTOR_TYPE = "deepseek41v"
_FIRST_RELEASE_ARCHITECTURE = "deepseek4-vision"
_NAME = re.compile(r"(?!\.).*mmproj.*\.gguf", re.IGNORECASE)
_FP32_BYTES = 4
_MOST_BLOCKS = 1024


@dataclass(frozen=True)
class VisionGeometry:
    blocks: int
    width: int
    mlp_width: int
    output_width: int  # the text model's hidden size
    min_pixels: int  # a smaller image is enlarged
    norm_eps: float = 1e-6

    @property
    def heads(self) -> int:
        return self.width // HEAD_DIM


RELEASE_VISION = VisionGeometry(blocks=32, width=1024, mlp_width=2816, output_width=5120, min_pixels=295_936)


@dataclass(frozen=True, eq=False)
class Projector:
    path: Path
    geometry: VisionGeometry
    tensors: dict[str, TensorInfo] = field(repr=False)
    router_biases: tuple[TensorInfo, ...] = field(repr=False)  # by layer
    files: tuple[Path, ...]  # the projector, and layout A's bias file

    def values(self) -> Iterator[tuple[str, NDArray[np.float32]]]:
        """Each tensor by its name, and last ROUTER_BIASES."""
        for name, tensor in self.tensors.items():
            yield name, _floats(tensor)
        yield ROUTER_BIASES, np.stack([_floats(tensor) for tensor in self.router_biases])


def vision_for(model: Geometry) -> VisionGeometry:
    """The released tower, or a small one for another model. It stands in where there is no file."""
    if model == RELEASE:
        return RELEASE_VISION
    return replace(RELEASE_VISION, blocks=2, width=2 * HEAD_DIM, mlp_width=192, output_width=model.hidden_size)


def stage_shapes(geometry: VisionGeometry) -> dict[str, dict[str, Shape]]:
    """The tower's tensors and their torch shapes, by the prefix of their names, in the order in which they are used."""
    width, mlp, output = geometry.width, geometry.mlp_width, geometry.output_width
    block: dict[str, Shape] = {
        "ln1.weight": (width,),
        "attn_qkv.weight": (3 * width, width),
        "attn_qkv.bias": (3 * width,),
        "attn_out.weight": (width, width),
        "attn_out.bias": (width,),
        "ln2.weight": (width,),
        "ffn_gate.weight": (mlp, width),
        "ffn_up.weight": (mlp, width),
        "ffn_down.weight": (width, mlp),
    }
    return {
        "v.patch_embd.": {"weight": (width, CHANNELS, PATCH_PIXELS, PATCH_PIXELS), "bias": (width,)},
        **{f"v.blk.{number}.": block for number in range(geometry.blocks)},
        "v.post_ln.": {"weight": (width,)},
        "mm.1.": {"weight": (output, CELL_PATCHES**2 * width), "bias": (output,)},
        "mm.2.": {"weight": (output, output), "bias": (output,)},
        "v.": dict.fromkeys(("token_embd.img_start", "token_embd.img_end", "image_newline"), (output,)),
    }


def projector_shapes(geometry: VisionGeometry) -> dict[str, Shape]:
    return {prefix + name: shape for prefix, stage in stage_shapes(geometry).items() for name, shape in stage.items()}


def find_projector(model_path: Path) -> Path | None:
    """A projector beside the model at `model_path`, or one folder up. As for the model, links are never resolved."""
    model_path = Path(os.path.abspath(model_path))
    folder = model_path if os.path.isdir(model_path) else model_path.parent
    return projector_in(folder) or projector_in(folder.parent)


def projector_in(folder: Path) -> Path | None:
    """Of several, one that names this release, and then one in BF16, which has the weights as they were trained."""
    try:
        files = sorted(path for path in folder.iterdir() if _NAME.fullmatch(path.name))
    except OSError:
        return None
    return min(files, key=lambda path: ("1017" not in path.name, "bf16" not in path.name.lower()), default=None)


def find_bias_file(projector: Path, first_shard: Path) -> Path:
    """Layout A's bias file: beside the model or the projector. If it is in neither place, where it belongs."""
    places = first_shard.with_name(BIAS_FILE), projector.with_name(BIAS_FILE)
    return next(filter(os.path.lexists, places), places[0])


def open_projector(path: Path, checkpoint: Checkpoint) -> Projector:
    """Reads the header of the projector at `path`, or in that folder, and refuses one that is not this model's."""
    if os.path.isdir(path):
        if (found := projector_in(path)) is None:
            raise InputError(f"{path} holds no projector, whose name would be like mmproj-BF16.gguf")
        path = found
    if not os.path.exists(path):
        raise InputError(f"the projector {path} {'is a broken link' if path.is_symlink() else 'does not exist'}")
    header = read_header(path)
    geometry = _read_geometry(header)
    if geometry.output_width != checkpoint.geometry.hidden_size:
        raise InputError(
            f"{path} is the projector of another model: its embeddings have {geometry.output_width} values, and "
            f"those of {checkpoint.path.name} have {checkpoint.geometry.hidden_size}"
        )
    if IMAGE_TOKEN not in checkpoint.vocabulary.tokens:
        raise InputError(f"{path} is of no use to {checkpoint.path.name}, whose vocabulary lacks {IMAGE_TOKEN}")
    header.check_extents()
    check_types(header.tensors.values())
    shapes = projector_shapes(geometry)
    if odd := sorted(shapes.keys() ^ header.tensors.keys()):
        raise InputError(f"the projector {path} {'lacks' if odd[0] in shapes else 'has no place for'} {odd[0]}")
    for name, shape in shapes.items():
        check_shape(header.tensors[name], shape)
    biases = _router_biases(path, checkpoint)
    files = (path, *dict.fromkeys(bias.path for bias in biases if bias.path not in checkpoint.files))
    return Projector(path, geometry, {name: header.tensors[name] for name in shapes}, biases, files)


def _read_geometry(header: Header) -> VisionGeometry:
    path, values = header.path, header.metadata
    architecture, kind = values.get(Keys.General.ARCHITECTURE), values.get("clip.projector_type")
    if architecture == _FIRST_RELEASE_ARCHITECTURE:
        raise InputError(f"{path} is the tower of the release before 1017, which has other weights")
    if architecture != "clip":
        raise InputError(f"{path} is not a projector: its architecture is {architecture!r}, not 'clip'")
    if kind != _PROJECTOR_TYPE:
        raise InputError(
            f"{path} is the projector of another model, or an early conversion: its type is {kind!r}, "
            f"not {_PROJECTOR_TYPE!r}"
        )

    def integer(name: str, only: int | None = None, most: int = 2**31) -> int:
        value = values.get(f"clip.vision.{name}")
        if type(value) is not int or not 0 < value <= most or only not in (None, value):
            raise InputError(f"{path}: clip.vision.{name} is {value!r}; v41 needs {only or f'1 to {most:,}'}")
        return value

    eps = values.get("clip.vision.attention.layer_norm_epsilon")
    if type(eps) is not float or not 0 < eps < 1:
        raise InputError(f"{path}: clip.vision.attention.layer_norm_epsilon is {eps!r}; v41 needs a small number")
    integer("patch_size", only=PATCH_PIXELS)
    integer("projector.scale_factor", only=CELL_PATCHES)
    return VisionGeometry(
        blocks=integer("block_count", most=_MOST_BLOCKS),
        width=integer("embedding_length", only=integer("attention.head_count") * HEAD_DIM),
        mlp_width=integer("feed_forward_length"),
        output_width=integer("projection_dim"),
        min_pixels=integer("image_min_pixels"),
        norm_eps=as_written(eps),
    )


def _router_biases(projector: Path, checkpoint: Checkpoint) -> tuple[TensorInfo, ...]:
    shapes = image_bias_shapes(checkpoint.geometry)
    if shapes.keys() <= checkpoint.image_biases.keys():
        return tuple(checkpoint.image_biases[name] for name in shapes)
    path, layer_bytes = find_bias_file(projector, checkpoint.path), checkpoint.geometry.experts * _FP32_BYTES
    if not os.path.isfile(path):
        raise InputError(f"{projector.name} needs {path}, as these shards lack the router's bias for images")
    if (nbytes := path.stat().st_size) != len(shapes) * layer_bytes:
        raise InputError(f"{path} has {nbytes:,} bytes, and this model's has {len(shapes) * layer_bytes:,}")
    return tuple(
        TensorInfo(name, GGMLQuantizationType.F32, shape, path, layer * layer_bytes, layer_bytes)
        for layer, (name, shape) in enumerate(shapes.items())
    )


def _floats(tensor: TensorInfo) -> NDArray[np.float32]:
    flat = replace(tensor, shape=(tensor.nbytes // tensor.row_bytes, tensor.shape[-1]))
    with SliceReader({tensor.name: TensorSlice(flat, *map(range, flat.shape))}, world_size=1) as reader:
        return reader.floats(tensor.name).reshape(tensor.shape)
