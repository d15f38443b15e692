"""The published IQ2_XXS build without its files: enough to plan its memory, or to rehearse it with random weights."""

from functools import cache
from pathlib import Path

from v41.checkpoint.catalog import unused_shapes
from v41.checkpoint.engram import EngramTable
from v41.checkpoint.files import Checkpoint, TensorInfo, open_checkpoint
from v41.checkpoint.formats import row_bytes
from v41.checkpoint.synth.geometries import RELEASE
from v41.checkpoint.synth.hashing import RELEASE_BUCKETS, fold_spellings, make_engram_hash
from v41.checkpoint.synth.vocabulary import PAD_TOKEN_ID, make_vocabulary
from v41.checkpoint.synth.weights import RandomWeights

_NO_FILE = Path("DeepSeek-V4.1-Flash-1017-IQ2_XXS")


def open_or_release(path: Path | None) -> Checkpoint:
    return release_checkpoint() if path is None else open_checkpoint(path)


@cache
def release_checkpoint() -> Checkpoint:
    """A checkpoint with the release's names, types and shapes. Its vocabulary is made up, and it has no bytes."""
    weights = RandomWeights(RELEASE, seed=0, types={})
    stored = {
        tensor.name: TensorInfo(tensor.name, tensor.type, tensor.shape, _NO_FILE, offset=0, nbytes=tensor.nbytes)
        for tensor in weights.backbone("B")
    }
    unused = {name: stored.pop(name) for name in unused_shapes(RELEASE)}
    vocabulary = make_vocabulary(RELEASE.vocab_size)
    engram_hash = make_engram_hash(RELEASE, fold_spellings(vocabulary.tokens), PAD_TOKEN_ID, RELEASE_BUCKETS)
    (table,) = weights.engram_tables("B", engram_hash.layer_rows)
    rows, width = table.shape
    return Checkpoint(
        path=_NO_FILE,
        layout="B",
        geometry=RELEASE,
        tensors=stored,
        unused_tensors=unused,
        engram_hash=engram_hash,
        engram_table=EngramTable(_NO_FILE, table.type, row_bytes(table.type, width), rows, parts=((0, 0),)),
        vocabulary=vocabulary,
        files=(),
    )
