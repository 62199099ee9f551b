"""Refuse a model that could never run here, from its config and its size alone."""

from pathlib import Path
from typing import Any

from modules.backends.loading import NEEDS_CODE, explain_failure, is_offloaded, using_torch
from modules.core.load_options import LoadOptions
from modules.core.memory import amount, gpu_memory, main_memory
from modules.errors import ModelError
from modules.weights.checkpoints.local import WRITERS, llama_server_for
from modules.weights.checkpoints.sizes import estimate


def preflight(options: LoadOptions, path: Path, size: int) -> None:
    """`path` is a folder with a config, or names a checkpoint, and `size` is that of its weights on disk."""
    if llama_server_for(path, options.general_path):  # it knows more architectures, and can run them from the disk
        return
    with using_torch():
        try:
            if (path / "config.json").is_file():
                _check_config(path, options)
        except Exception as error:
            raise ModelError(explain_failure(error)) from error
        gpu = None if options.cpu else gpu_memory()
    needed, room = estimate(path, size, on_cpu=not gpu).size("int4"), main_memory().total + (gpu.total if gpu else 0)
    if needed > room and not is_offloaded(options):
        raise ModelError(f"it is too large: it takes at least {amount(needed)} of memory, and there is {amount(room)}.")


def _check_config(folder: Path, options: LoadOptions) -> None:
    from transformers import AutoConfig, PreTrainedConfig
    from transformers.quantizers.auto import get_hf_quantizer

    stated, _ = PreTrainedConfig.get_config_dict(folder)
    if "auto_map" in stated and options.trust_remote_code:  # only its own code could tell
        return
    config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    if not _writes_text(config):
        if "auto_map" in stated:
            raise ModelError(NEEDS_CODE)
        [kind, *_] = config.architectures or [config.model_type]
        raise ModelError(f"it is a {kind}, not a causal or encoder-decoder language model.")
    # This raises if the checkpoint is quantised, and the library that reads it is not installed.
    get_hf_quantizer(config, None, device_map={"": "cpu"} if options.cpu else "auto", weights_only=True, user_agent={})


def _writes_text(config: Any) -> bool:
    from transformers.models.auto import modeling_auto as auto

    kind = type(config)
    if config.is_encoder_decoder:
        return kind in auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING
    has_head = any(name.endswith(WRITERS) for name in config.architectures or ())
    is_encoder = kind in auto.MODEL_FOR_MASKED_LM_MAPPING and not has_head  # BERT and its like
    return kind in auto.MODEL_FOR_CAUSAL_LM_MAPPING and not is_encoder
