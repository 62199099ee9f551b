"""Checks that refuse a model before its weights are downloaded or loaded."""

import re
from pathlib import Path
from typing import TYPE_CHECKING, Final

from modules.backends.gguf_runner import allowed_llama_server, choose_runner
from modules.backends.load_errors import NEEDS_CODE, explain_failure
from modules.backends.loading import is_offloaded, using_torch
from modules.core.load_options import LoadOptions
from modules.core.memory import amount, gpu_memory, main_memory
from modules.errors import ModelError
from modules.weights.checkpoints.adapters import adapter_weights
from modules.weights.checkpoints.local import CHECKPOINTS, WRITERS, checkpoints_in, is_gguf, suffix_of, weight_files
from modules.weights.checkpoints.signatures import require_weights
from modules.weights.checkpoints.sizes import estimate, footprint
from modules.weights.text_part import text_config

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

_EXPERT_KEY: Final = re.compile(rb'"num_(local_)?experts":\s*[1-9]')
_EXPERTS_IN_NAME: Final = re.compile(r"(?i)\db-a\d|\dx\d+b|moe|gpt-oss")


def require_model(path: Path) -> None:
    """Raise unless these are the files of a whole model."""
    if path.is_file() and suffix_of(path) not in CHECKPOINTS and not is_gguf(path):
        raise ModelError("a single file must be an RWKV checkpoint (.pth) or a .gguf. Otherwise, name its folder.")
    if path.is_dir() and not ((path / "config.json").is_file() and weight_files(path)):
        if checkpoints := [checkpoint.name for checkpoint in checkpoints_in(path)]:
            raise ModelError(f"name one of the checkpoints in it: {', '.join(checkpoints)}.")
        if adapter_weights(path):
            raise ModelError("it is a LoRA adapter. Load the model that it was made for, and apply it to that.")
        raise ModelError("the folder needs config.json and the weights, an RWKV .pth file, or a .gguf.")
    require_weights(path)


def preflight(options: LoadOptions, path: Path, size: int) -> None:
    """Raise if the model could never run here, judging by its config and its size.

    `path` is a folder with a config, or names a checkpoint. `size` is that of its weights on disk.
    """
    if is_gguf(path):
        choose_runner(path, options).require()
    if (is_gguf(path) or suffix_of(path) == ".gguf") and allowed_llama_server(
        options
    ):  # it can run a file from the disk
        return
    with using_torch():
        try:
            if (path / "config.json").is_file():
                _check_config(path, options)
        except Exception as error:
            raise ModelError(explain_failure(error)) from error
        gpu = None if options.cpu else gpu_memory()
    needed, room = estimate(path, size, on_cpu=not gpu).size("int4"), main_memory().total + (gpu.total if gpu else 0)
    if needed > room and not is_offloaded(options) and not _may_have_experts(path):
        raise ModelError(f"it is too large: it takes at least {amount(needed)} of memory, and there is {amount(room)}.")


def _may_have_experts(path: Path) -> bool:
    """Whether most of it might stay on the disk. Of a GGUF file that is not here yet, only the name tells."""
    if is_gguf(path):
        return footprint(path, on_cpu=True).expert_share > 0
    config = path / "config.json"
    return bool(_EXPERT_KEY.search(config.read_bytes()) if config.is_file() else _EXPERTS_IN_NAME.search(path.name))


def _check_config(folder: Path, options: LoadOptions) -> None:
    from transformers import AutoConfig, PreTrainedConfig
    from transformers.quantizers.auto import get_hf_quantizer

    stated, _ = PreTrainedConfig.get_config_dict(folder)
    if "auto_map" in stated and options.trust_remote_code:  # checking would mean running its code
        return
    config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    if not _generates_text(config):
        if "auto_map" in stated:
            raise ModelError(NEEDS_CODE)
        [kind, *_] = config.architectures or [config.model_type]
        raise ModelError(f"it is a {kind}, not a causal or encoder-decoder language model.")
    # This raises if the checkpoint is quantised, and the library that reads it is not installed.
    get_hf_quantizer(config, None, device_map={"": "cpu"} if options.cpu else "auto", weights_only=True, user_agent={})


def _generates_text(config: "PreTrainedConfig") -> bool:
    from transformers.models.auto import modeling_auto as auto

    kind = type(config)
    if config.is_encoder_decoder:
        return kind in auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING
    if text_config(config) is not config and kind in auto.MODEL_FOR_MULTIMODAL_LM_MAPPING:
        return True
    has_head = any(name.endswith(WRITERS) for name in config.architectures or ())
    is_encoder = kind in auto.MODEL_FOR_MASKED_LM_MAPPING and not has_head  # BERT and its like
    return kind in auto.MODEL_FOR_CAUSAL_LM_MAPPING and not is_encoder
