"""The sizes in a config that the kernels have limits on. None of this imports torch."""

from typing import Any, Final, NamedTuple

ROWS: Final = 32  # so that an expert or a state is whole panels on any processor


class ExpertSizes(NamedTuple):
    number: int
    """0 in a dense model."""
    used: int
    inner: int


def expert_sizes(config: Any) -> ExpertSizes:
    def first(*names: str) -> int:
        return next(filter(None, (getattr(config, name, None) for name in names)), 0)

    if not getattr(config, "enable_moe_block", True) or not (number := first("num_local_experts", "num_experts")):
        return ExpertSizes(0, 0, 0)
    used, inner = first("num_experts_per_tok", "top_k_experts"), first("moe_intermediate_size", "intermediate_size")
    return ExpertSizes(number=number, used=used, inner=inner)


def expert_weights(config: Any) -> int:
    """Return how many weights the experts have, if every layer has them."""
    number, _, inner = expert_sizes(config)
    return int(3 * number * inner * config.hidden_size * config.num_hidden_layers) if number else 0


def active_weights(config: Any, count: int) -> int:
    """Return about how many of a model's `count` weights a token is multiplied by."""
    number, used, _ = expert_sizes(config)
    layer_inputs = getattr(config, "hidden_size_per_layer_input", 0)
    table = config.vocab_size * config.num_hidden_layers * layer_inputs if layer_inputs else 0
    return int(max(count - table - expert_weights(config) * (number - used) // max(number, 1), count // 64))


def unsupported_reason(config: Any) -> str | None:
    """Return why the kernels cannot run a config's experts or its delta rule, or None if they can."""
    number, used, inner = expert_sizes(config)
    if number and (inner % ROWS or config.hidden_size % ROWS):
        return f"the tuned forward needs experts whose sizes are multiples of {ROWS}"
    if getattr(config, "linear_value_head_dim", 0) % ROWS:
        return f"the tuned forward needs linear attention whose heads are multiples of {ROWS}"
    return f"it uses {used} of {number} experts" if number and not 0 < used <= number else None
