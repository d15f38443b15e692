"""The conformance data for images, and the tiny checkpoint as it needs to be for them."""

import base64
import json
import shutil
from functools import cache

import numpy as np
import pytest
from safetensors.numpy import load_file

from tests.checkpoint.layout_b import complete_layout_b
from tests.conformance_rule import OUTLIER, position_errors
from tests.data_files import TINY_DIR, VISION_DIR

PROJECTOR = VISION_DIR / "mmproj-Tiny-BF16.gguf"
BIASES = VISION_DIR / "exp_probs_b_vl.f32"
FACTS = json.loads((VISION_DIR / "prompts.json").read_text())
RELEASE_FACTS = json.loads((VISION_DIR / "release.json").read_text())

_LAYERS = 7
_OLD_HEADER_BYTES = 15_584


@pytest.fixture(scope="session")
def seeing_dirs(tmp_path_factory):
    """By layout, the folder of the tiny checkpoint with an image token, and its projector."""
    a, b = tmp_path_factory.mktemp("seeing-a"), tmp_path_factory.mktemp("seeing-b")
    (header,) = VISION_DIR.glob("*.header")
    for path in (*TINY_DIR.glob("*.gguf"), PROJECTOR, BIASES):
        if path.stem == header.stem:
            (a / path.name).write_bytes(header.read_bytes() + path.read_bytes()[_OLD_HEADER_BYTES:])
        else:
            (a / path.name).symlink_to(path)
    complete_layout_b(TINY_DIR, b, np.fromfile(BIASES, "<f4").reshape(_LAYERS, -1))
    for path in (*VISION_DIR.glob("*-of-00006.gguf"), PROJECTOR):
        shutil.copyfile(path, b / path.name)
    return {"A": a, "B": b}


@cache
def golden_arrays():
    return load_file(VISION_DIR / "goldens.safetensors")


def golden_of(name):
    return {key.partition(".")[2]: array for key, array in golden_arrays().items() if key.startswith(f"{name}.")}


def data_url(image):
    """For a file's bytes, or the name of one in the data."""
    data = (VISION_DIR / image).read_bytes() if isinstance(image, str) else image
    return f"data:image/png;base64,{base64.b64encode(data).decode()}"


def image_url(image, **fields):
    return {"type": "image_url", "image_url": {"url": data_url(image), **fields}}


def with_images(messages):
    """The data's messages, with each file in the place of its name."""

    def part_of(part):
        return image_url(part["image_url"]["url"]) if "image_url" in part else part

    return [
        m | {"content": list(map(part_of, m["content"]))} if isinstance(m["content"], list) else m for m in messages
    ]


def assert_sees(golden, prompt_logits, greedy_logits, rule):
    """The three sets of tests/data/vision/README.md. `greedy_logits` may stop early."""
    greedy = position_errors(greedy_logits, golden["greedy_logits"][: len(greedy_logits)])
    count, is_image = len(golden["logits"]), golden["types"] >= 0
    prompt = position_errors(prompt_logits[-count:], golden["logits"])
    is_later_text = np.maximum.accumulate(is_image) & ~is_image
    sets = {
        "greedy": greedy,
        "image": prompt[is_image[-count:]],
        "text": np.concatenate([prompt[is_later_text[-count:]], greedy]),
    }
    for name, errors in sets.items():
        median, outliers = np.median(errors), np.mean(errors > OUTLIER)
        print(f"{name} positions: median {median:.4f}, {outliers:.0%} above {OUTLIER}")
        assert np.isfinite(errors).all()
        assert median <= rule.median
        assert outliers <= rule.outlier_share
