"""A family of decoders with a tuned forward, and whether that computes what a config asks for."""

import re
from collections.abc import Callable, Mapping
from inspect import getfile
from pathlib import Path
from typing import Any, Final, NamedTuple

from modules.backends.architectures.layers import rope
from modules.backends.architectures.layers.reader import LayerReader
from modules.backends.architectures.layers.sublayer import DecoderLayer
from modules.weights import layer_sizes

# The config keys that the shared layers honour, and then those that transformers reads but cannot change the result.
_KNOWN_KEYS: Final = frozenset(
    """attention_bias head_dim hidden_act hidden_size intermediate_size layer_types max_position_embeddings
    max_window_layers mlp_bias model_type moe_intermediate_size num_attention_heads num_experts num_experts_per_tok
    num_hidden_layers num_key_value_heads num_local_experts original_max_position_embeddings partial_rotary_factor
    rms_norm_eps rope_parameters rope_scaling rope_theta sliding_window tie_word_embeddings use_sliding_window
    vocab_size

    attention_dropout bos_token_id dtype eos_token_id initializer_range output_router_logits pad_token_id
    pretraining_tp router_aux_loss_coef use_cache""".split()  # noqa: SIM905
)
_SHARED_SOURCES: Final = ("cache_utils.py", "masking_utils.py", "modeling_rope_utils.py")
_READ_BY_ALL: Final = ("per_layer_config", "quantization_config")
_KEY_IN_CODE: Final = re.compile(r"""config\.(\w+)|(?:config,|kwargs\.\w+\()\s*["'](\w+)""")
GELU: Final = ("hidden_activation", "gelu_pytorch_tanh")


class Scales(NamedTuple):
    """What a family multiplies its embeddings and its logits by, and where it soft-caps those."""

    embedding: float = 1
    logits: float = 1
    softcap: float | None = None


class Family(NamedTuple):
    name: str
    load_layer: Callable[[LayerReader[Any]], DecoderLayer[Any]]
    config_keys: tuple[str, ...] = ()
    """The keys that it honours beside the common ones. Any other that transformers reads selects the general path."""
    scales: Callable[[Any], Scales] = lambda config: Scales()
    norm_offset: float = 0
    """What is added to the stored weights of its norms."""
    activation: tuple[str, str] = ("hidden_act", "silu")
    """The config key that names it, and the value for which its layers are built."""
    has_partial_rope: bool = False
    has_mtp: bool = False
    """Whether it can draft with a checkpoint's multi-token-prediction layer."""
    renamed: Mapping[str, str] = {}
    """The parts of its tensors' names that differ from those of the shared layers."""
    own_reason: Callable[[Any], str | None] = lambda config: None

    def unsupported_reason(self, stated: Mapping[str, Any], config: Any) -> str | None:
        """Return why the tuned forward might not compute what transformers does. `stated` is the config's file."""
        keys = (key for key in stated.keys() - {*_KNOWN_KEYS, *self.config_keys} if _is_set(key, stated[key]))
        if unknown := _keys_read(type(config)).intersection(keys):
            return f"the tuned forward does not know the config key {min(unknown)}"
        if (activation := getattr(config, *self.activation)) != self.activation[1]:
            return f"the tuned forward does not know {activation}"
        return (
            rope.unsupported_reason(config, self.has_partial_rope)
            or layer_sizes.unsupported_reason(config)
            or self.own_reason(config)
        )


def _is_set(key: str, value: object) -> bool:
    return value is False if key == "is_causal" else value is not None and value is not False


def _keys_read(config_class: type) -> frozenset[str]:
    """Return the config keys that transformers' code for a model names. Reading it is much faster than importing it."""
    folder = Path(getfile(config_class)).parent
    paths = [*folder.glob("configuration_*.py"), *folder.glob("modeling_*.py")]
    paths += [folder.parents[1] / name for name in _SHARED_SOURCES]
    named = (key for path in paths for pair in _KEY_IN_CODE.findall(path.read_text("utf-8")) for key in pair)
    return frozenset([*named, *config_class.__annotations__, *_READ_BY_ALL])
