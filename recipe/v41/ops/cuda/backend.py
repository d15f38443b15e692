"""The cuda backend, and the shapes that its kernels take."""

from v41.checkpoint.geometry import Geometry
from v41.errors import InputError
from v41.ops.cuda.attention import AttentionOps
from v41.ops.cuda.copying import CopyingOps
from v41.ops.cuda.drafting import CudaDraftingOps
from v41.ops.cuda.indexer import IndexerOps
from v41.ops.cuda.moe import MoeOps
from v41.ops.cuda.paging import PagingOps
from v41.ops.cuda.routing import RoutingOps
from v41.ops.cuda.rows import RowOps
from v41.ops.cuda.sampling import CudaSamplingOps
from v41.ops.cuda.stream import StreamOps
from v41.ops.toolchain.sources import kernel_table


class CudaOps(
    CudaSamplingOps,
    CudaDraftingOps,
    CopyingOps,
    StreamOps,
    RowOps,
    IndexerOps,
    PagingOps,
    AttentionOps,
    RoutingOps,
    MoeOps,
):
    """Every op as v41k kernels. Nothing here waits for the GPU or allocates, so a pass can be captured."""


def check_geometry(geometry: Geometry, down_parts: int) -> None:
    """Refuses a model whose shapes the kernels do not cover. The input of `down` is split in `down_parts`."""
    kernels = kernel_table()
    scorer, router = kernels["index_scores"].constants, kernels["route"].constants
    experts = kernels["expert_up_gemv_q8_0"].constants
    group = experts["GROUP"]
    required = {
        "attention head size": (geometry.head_dim, kernels["attend"].constants["WIDTH"]),
        "index head size": (geometry.index_head_dim, scorer["KEY_WIDTH"]),
    }
    bounded = {
        "hidden size": (geometry.hidden_size, experts["MAX_QUANTIZED_COLUMNS"]),
        "expert width": (geometry.expert_width, experts["MAX_QUANTIZED_COLUMNS"]),
        "number of index heads": (geometry.index_heads, scorer["MAX_HEADS"]),
        "number of experts": (geometry.experts, router["MAX_EXPERTS"]),
        "number of experts for a token": (geometry.experts_per_token, router["WARP"]),
    }
    matrix_inputs = {
        "hidden size": geometry.hidden_size,
        "query rank": geometry.query_rank,
        "output rank": geometry.output_rank,
        "expert width": geometry.expert_width,
        "Engram head size": geometry.engram_head_dim,
    }
    problems = [
        *(f"its {name} is {found}, not {value}" for name, (found, value) in required.items() if found != value),
        *(f"its {name} is {found}, above {most}" for name, (found, most) in bounded.items() if found > most),
        *(
            f"its {name} is {found}, not a multiple of {group}"
            for name, found in matrix_inputs.items()
            if found % group
        ),
    ]
    if (down_inputs := geometry.expert_width // down_parts) % (vector := router["VECTOR"]):
        problems.append(
            f"with VLLM_V41_DOWN_ROWS=0 a rank has {down_inputs} inputs of `down`, not a multiple of {vector}"
        )
    if problems:
        raise InputError(f"the CUDA kernels cannot run this model: {'; '.join(problems)}. It runs with --device cpu")
