"""Loads the vision tower once, into memory that all ranks share."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from v41.checkpoint.files import Checkpoint
from v41.checkpoint.projector import IMAGE_TOKEN, Projector, vision_for
from v41.checkpoint.synth.tower import random_tower
from v41.engine.images import shared_tower
from v41.plugin.common.worker_config import VisionConfig
from v41.settings.serve import ServeSettings

logger = logging.getLogger(__name__)


@contextmanager
def vision_config(
    settings: ServeSettings, checkpoint: Checkpoint, projector: Projector | None
) -> Iterator[VisionConfig | None]:
    if settings.mmproj is None:
        yield None
        return
    if projector is not None:
        geometry, values = projector.geometry, projector.values()
        logger.info("The model sees images through %s.", projector.path)
    else:
        geometry = vision_for(checkpoint.geometry)
        values = random_tower(geometry, checkpoint.geometry)
    tokens = checkpoint.vocabulary.tokens
    token = tokens.index(IMAGE_TOKEN) if IMAGE_TOKEN in tokens else checkpoint.engram_hash.pad_token_id  # a dummy's
    with shared_tower(geometry, checkpoint.geometry, values, half=settings.device == "cuda") as tower:
        yield VisionConfig(tower=tower, token=token)
