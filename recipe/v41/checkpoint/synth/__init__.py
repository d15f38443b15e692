"""Random checkpoints in the release's format, for the demo, for tests and for rehearsals at full size."""

from v41.checkpoint.synth.assembly import demo_checkpoint, plan_checkpoint, write_checkpoint
from v41.checkpoint.synth.blocks import random_blocks
from v41.checkpoint.synth.geometries import RELEASE, TINY, release_shapes

__all__ = [
    "RELEASE",
    "TINY",
    "demo_checkpoint",
    "plan_checkpoint",
    "random_blocks",
    "release_shapes",
    "write_checkpoint",
]
