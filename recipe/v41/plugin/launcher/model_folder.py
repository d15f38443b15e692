"""The Hugging Face style folder that vLLM is pointed at, made from the GGUF header. It holds no weights."""

import json
from importlib.metadata import version
from pathlib import Path

from v41.checkpoint.files import Checkpoint
from v41.checkpoint.tokenizer import write_tokenizer_files
from v41.plugin.common.vllm_flags import ARCHITECTURE, MODEL_TYPE


def write_model_folder(checkpoint: Checkpoint, folder: Path) -> None:
    geometry = checkpoint.geometry
    special_tokens = {"bos_token_id": checkpoint.bos_token_id, "eos_token_id": checkpoint.eos_token_id}
    config = {
        "model_type": MODEL_TYPE,
        "architectures": [ARCHITECTURE],
        # Without this key, transformers before 5.23 takes any large vocabulary for an old Mistral's with a wrong regex.
        "transformers_version": version("transformers"),
        "dtype": "float16",
        "vocab_size": geometry.vocab_size,
        "hidden_size": geometry.hidden_size,
        "num_hidden_layers": geometry.layers,
        "num_attention_heads": geometry.heads,
        "head_dim": geometry.head_dim,
        "max_position_embeddings": geometry.context_length,
        **special_tokens,
    }
    folder.mkdir()
    write_tokenizer_files(checkpoint, folder)
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "generation_config.json").write_text(json.dumps(special_tokens))
