"""SillyTavern's presets, whose settings have other names."""

from typing import Any, Final

from modules.core.settings import PRESET_TOPICS, UNSUPPORTED, controls

_OUR_NAMES: Final = {
    "temp": "temperature",
    "typical": "typical_p",
    "rep_pen": "repetition_penalty",
    "rep_pen_range": "repetition_penalty_range",
    "encoder_rep_pen": "encoder_repetition_penalty",
    "freq_pen": "frequency_penalty",
    "presence_pen": "presence_penalty",
    "dynatemp": "dynamic_temperature",
    "min_temp": "dynatemp_low",
    "max_temp": "dynatemp_high",
    "nsigma": "top_n_sigma",
    "mirostat": "mirostat_mode",
    "tail_free_sampling": "tfs",
    "repetition_penalty_frequency": "frequency_penalty",
    "repetition_penalty_presence": "presence_penalty",
    "genamt": "max_new_tokens",
    "openai_max_tokens": "max_new_tokens",
}
_UNTRANSLATED: Final = (
    *("rep_pen_slope", "rep_pen_decay", "repetition_penalty_slope", "phrase_rep_pen", "math1_quad", "skew"),
    *("order", "banned_tokens", "logit_bias"),
)
_NOVELAI_SIGNS: Final = frozenset({"tail_free_sampling", "repetition_penalty_frequency", "phrase_rep_pen"})


def is_tavern_preset(values: dict[str, Any]) -> bool:
    return bool(values.keys() & {"temp", "rep_pen", "openai_max_tokens", *_NOVELAI_SIGNS})


def translate_preset(values: dict[str, Any]) -> dict[str, Any]:
    """Translate only the samplers and the reply's length. The rest is about SillyTavern's connections."""
    samplers = {name for name, control in controls().items() if control.topic in PRESET_TOPICS}
    wanted = {*samplers, *UNSUPPORTED, "max_new_tokens"} - {"negative_prompt"}
    names = _OUR_NAMES
    if values.keys() & _NOVELAI_SIGNS:  # in the other presets, this is the context's length.
        names = names | {"max_length": "max_new_tokens"}
    return {ours: value for name, value in values.items() if (ours := names.get(name, name)) in wanted}


def untranslated(values: dict[str, Any]) -> list[str]:
    """Return the names of the samplers that are on in it, and that `translate_preset` leaves out."""
    return [name for name in _UNTRANSLATED if values.get(name) and values[name] not in ("off", "0")]
