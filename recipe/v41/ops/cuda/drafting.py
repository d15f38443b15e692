"""The drafter's own ops: drafting.cu."""

from gguf import GGMLQuantizationType as Type
from torch import Tensor

from v41.checkpoint.geometry import STREAMS
from v41.ops.cuda.base import KernelOps, contiguous, vectors
from v41.ops.drafting import PROPOSAL_HEADER, Markov
from v41.ops.matrix import Layout, Matrix
from v41.ops.operands import Draws, ResidualStream


class CudaDraftingOps(KernelOps):
    def tap_stream(self, stream: ResidualStream, out: Tensor) -> None:
        tokens, width = out.shape
        self.launcher.launch(
            "tap_stream",
            (tokens, self._blocks(width, "tap_stream")),
            copies=contiguous(stream.copies, tokens, STREAMS, width),
            width=width,
            out=out,
            out_stride=out.stride(0),
        )

    def propose_draft(
        self, logits: Tensor, embeddings: Tensor, markov: Markov, positions: Tensor, slots: Tensor, draws: Draws
    ) -> Tensor:
        (sequences, count), rank = logits.shape, embeddings.shape[1]
        proposals, blocks = self._floats(sequences, PROPOSAL_HEADER + rank), self._blocks(count, "score_drafts")
        with self.workspace.scope():
            shared: dict[str, Tensor | int] = {
                "best_scores": self._floats(sequences, blocks),
                "best_tokens": self._integers(sequences, blocks),
                "rank": rank,
                "first_token": markov.first_token,
            }
            self.launcher.launch(
                "score_drafts",
                (blocks, sequences),
                logits=logits,
                logits_stride=logits.stride(0),
                count=count,
                head=_bf16(markov.head, count, rank),
                embedding=embeddings,
                embedding_stride=embeddings.stride(0),
                positions=positions[:, None],
                position_stride=positions.stride(0),
                slots=contiguous(slots, sequences),
                seeds=draws.seed,
                temperatures=draws.temperature,
                **shared,
            )
            table = _bf16(markov.embed, count, rank)
            self.launcher.launch(
                "propose_draft", (sequences,), blocks=blocks, table=table, proposal=proposals, **shared
            )
        return proposals

    def choose_draft(self, proposals: Tensor, tokens: Tensor, embeddings: Tensor) -> None:
        (sequences, rank), ranks = embeddings.shape, proposals.shape[1]
        self.launcher.launch(
            "choose_draft",
            (sequences,),
            proposals=contiguous(proposals, sequences, ranks, PROPOSAL_HEADER + rank),
            ranks=ranks,
            rank=rank,
            token=tokens[:, None],
            token_stride=tokens.stride(0),
            embedding=embeddings,
            embedding_stride=embeddings.stride(0),
        )

    def judge_drafts(
        self, stream: ResidualStream, embeddings: Tensor, drafts: Tensor, projection: Tensor
    ) -> tuple[Tensor, Tensor]:
        (tokens, _, width), rank = stream.copies.shape, embeddings.shape[1]
        hidden, confidence = self._floats(tokens, width), self._floats(tokens)
        self.launcher.launch(
            "judge_drafts",
            (tokens,),
            copies=contiguous(stream.copies, tokens, STREAMS, width),
            pending=contiguous(stream.pending, tokens, STREAMS),
            width=width,
            embeddings=contiguous(embeddings, tokens, rank),
            rank=rank,
            drafts=contiguous(drafts, tokens),
            projection=contiguous(projection, width + rank),
            hidden=hidden,
            confidence=confidence,
        )
        return hidden, confidence


def _bf16(matrix: Matrix, rows: int, columns: int) -> Tensor:
    if matrix.layout != (wanted := Layout(Type.BF16, rows, columns)):
        raise ValueError(f"expected {wanted}; got {matrix.layout}")
    return vectors(matrix.data, wanted.nbytes)
