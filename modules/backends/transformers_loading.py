"""Load a transformers checkpoint with its own values, on the fastest path that computes the same."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from sentencepiece import SentencePieceProcessor
from transformers import AutoConfig, AutoTokenizer, GenerationConfig, TokenizersBackend
from transformers.models.auto.tokenization_auto import get_tokenizer_config
from transformers.utils import logging as transformers_logging

from modules.backends import devices
from modules.backends.architectures.decoder import Decoder
from modules.backends.architectures.registry import FAMILIES
from modules.backends.contract import Backend
from modules.backends.kv_cache.paged import PagedBackend
from modules.backends.packer import Packer
from modules.core.load_options import LoadOptions
from modules.errors import ModelError
from modules.kernels.cpu.ops import CpuOps
from modules.kernels.ops import Ops
from modules.weights.checkpoint import EMBEDDING, type_name
from modules.weights.checkpoints.adapters import Adapter
from modules.weights.checkpoints.local import weight_files
from modules.weights.checkpoints.sizes import footprint
from modules.weights.lora import AdaptedCheckpoint
from modules.weights.safetensors_reader import Weights
from modules.weights.tokenizers.contract import Tokenizer
from modules.weights.tokenizers.hugging_face import TransformersTokenizer


def load_transformers(
    folder: Path, options: LoadOptions, adapters: Sequence[Adapter] = ()
) -> tuple[Backend, Tokenizer]:
    _quieten()
    config = AutoConfig.from_pretrained(folder, trust_remote_code=options.trust_remote_code)
    weights, tokenizer = Weights(folder, config, adapters), _load_tokenizer(folder, config, options)
    reason = _unsupported_reason(folder, config, weights, options)
    if reason and options.weights != "exact" and (options.cpu_memory or not devices.is_on_cpu(options)):
        raise ModelError(f"--weights {options.weights} needs a tuned forward, or --cpu and room in memory ({reason}).")
    ops: Ops[Any] = CpuOps() if reason else devices.tuned_ops(options, weights.dtype)
    packer = Packer(ops, options.weights, weight_files(folder), [file for each in adapters for file in each.files])
    if reason:
        from modules.backends.general.transformers_backend import load_general  # its imports take seconds

        return load_general(folder, config, weights, packer, options, reason), tokenizer
    network = Decoder(FAMILIES[config.model_type], AdaptedCheckpoint(weights, adapters), packer)
    return PagedBackend(network, weights.count, type_name(weights.dtype), options), tokenizer


def unpack_gguf(path: Path, options: LoadOptions) -> Backend:
    """Load a GGUF file on the general path. transformers dequantises its weights to floats."""
    from modules.backends.general.transformers_backend import TransformersBackend
    from modules.backends.general.transformers_network import load_gguf_network

    _quieten()
    try:
        config = AutoConfig.from_pretrained(path.parent, gguf_file=path.name, trust_remote_code=False)
    except ValueError as error:  # it knows few of llama.cpp's architectures
        cause = str(error).rstrip(".")
        raise ModelError(f"transformers cannot read it ({cause}). llama.cpp's llama-server may run it.") from error
    network, how = load_gguf_network(path, config, devices.is_on_cpu(options))
    return TransformersBackend(network, f"general path: transformers {how} (unpacked from GGUF)", options)


def _quieten() -> None:
    transformers_logging.disable_progress_bar()
    transformers_logging.set_verbosity_error()


def _unsupported_reason(folder: Path, config: Any, weights: Weights, options: LoadOptions) -> str | None:
    size = footprint(folder, devices.is_on_cpu(options)).size(options.weights)
    if reason := devices.unsupported_reason(options, size):
        return reason
    if config.model_type not in FAMILIES:
        return f"{config.model_type} has no tuned forward"
    if reason := FAMILIES[config.model_type].unsupported_reason(folder, config):
        return reason
    if FAMILIES[config.model_type].has_experts and (weights.adapters or not devices.is_on_cpu(options)):
        return "the tuned forward runs experts only on a CPU, and without adapters"
    readable = weights.dtype and EMBEDDING in weights
    return None if readable else "the tuned forward reads only plain safetensors"


def _load_tokenizer(folder: Path, config: Any, options: LoadOptions) -> TransformersTokenizer:
    declared = get_tokenizer_config(folder)
    has_own_code = options.trust_remote_code and "auto_map" in declared
    if (folder / "tokenizer.model").is_file() and not ((folder / "tokenizer.json").is_file() or has_own_code):
        tokenizer = _load_sentencepiece(folder, declared)
    else:
        tokenizer = AutoTokenizer.from_pretrained(folder, config=config, trust_remote_code=options.trust_remote_code)
    if not tokenizer.encode("a", add_special_tokens=False):  # transformers makes up an empty one
        raise ModelError("its tokenizer files are missing.")
    configs = [config, config.get_text_config()]
    with suppress(OSError):
        configs.append(GenerationConfig.from_pretrained(folder))
    return TransformersTokenizer(tokenizer, _end_tokens(configs))


def _load_sentencepiece(folder: Path, declared: dict[str, Any]) -> Any:
    """Load tokenizer.model with the generic class, because only that follows the file's merge order and normaliser."""
    try:
        model = SentencePieceProcessor(model_file=str(folder / "tokenizer.model"))
    except (OSError, RuntimeError) as error:
        raise ModelError("its tokenizer.model is damaged, or is not a SentencePiece model.") from error
    return TokenizersBackend.from_pretrained(folder, add_bos_token=declared.get("add_bos_token", model.bos_id() >= 0))


def _end_tokens(configs: list[Any]) -> list[int | None]:
    declared = (getattr(config, "eos_token_id", None) for config in configs)
    return [end for ids in declared for end in (ids if isinstance(ids, list) else [ids])]
