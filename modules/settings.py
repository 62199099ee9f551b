"""Every generation setting, declared once. The page's panel, presets, the APIs and docs/settings.md derive from it."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from difflib import get_close_matches
from typing import Annotated, Any, Final, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError
from pydantic_core import ErrorDetails

from modules.errors import InputError
from modules.stop_field import format_stop_field, parse_stop_field

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Control:
    """How a setting appears on the page. A `step` makes it a slider. Presets set the topics in PRESET_TOPICS."""

    label: str
    topic: str
    step: float | None = None
    prominent: bool = False


SAMPLING, REPETITION, STOPPING, PROMPT, OUTPUT = "Sampling", "Repetition", "Stopping", "Prompt", "Output"
PRESET_TOPICS: Final = (SAMPLING, REPETITION)


def _literal_strings(value: object) -> tuple[str, ...]:
    strings = [value] if isinstance(value, str) else value
    if not isinstance(strings, list | tuple) or not all(isinstance(string, str) for string in strings):
        raise InputError(f"expected text or a list of texts, not {value!r}")
    return tuple(string for string in strings if string)


def _quoted_strings(value: object) -> tuple[str, ...]:
    return _literal_strings(parse_stop_field(value) if isinstance(value, str) else value)


LiteralStrings = Annotated[tuple[str, ...], BeforeValidator(_literal_strings)]
QuotedStrings = Annotated[tuple[str, ...], BeforeValidator(_quoted_strings)]

# Other tools' settings that would change the reply, with the value at which each does nothing.
UNSUPPORTED: Final[Mapping[str, object]] = {
    **dict.fromkeys(["typical_p", "tfs", "encoder_repetition_penalty", "guidance_scale", "num_beams"], 1),
    **dict.fromkeys(["top_a", "top_n_sigma", "epsilon_cutoff", "eta_cutoff", "smoothing_factor", "xtc_probability"], 0),
    **dict.fromkeys(["adaptive_target", "dry_multiplier", "frequency_penalty", "presence_penalty", "penalty_alpha"], 0),
    **dict.fromkeys(["no_repeat_ngram_size", "mirostat_mode", "min_length"], 0),
    **dict.fromkeys(["dynamic_temperature", "temperature_last", "ban_eos_token"], False),
    **dict.fromkeys(["negative_prompt", "custom_token_bans", "grammar_string"], ""),
}


class Settings(BaseModel):
    """The defaults are neutral: no penalty, no truncating sampler, and nothing from the checkpoint."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True)

    temperature: Annotated[float, Field(ge=0, le=5), Control("Temperature", SAMPLING, 0.01, prominent=True)] = 1.0
    """Higher is more varied. 0 always takes the likeliest token."""
    max_new_tokens: Annotated[int, Field(ge=0), Control("Reply length", STOPPING, prominent=True)] = 512
    """The most tokens that a reply may have."""
    custom_stopping_strings: Annotated[QuotedStrings, Control("Stopping strings", STOPPING, prominent=True)] = ()
    r"""The reply ends before any of these. Quote each one: `"\n", "###", "Alice:"`."""
    stop: LiteralStrings = ()
    """More stops, as OpenAI's API takes them: one literal text or a list."""

    top_k: Annotated[int, Field(ge=0), Control("Top-k", SAMPLING)] = 0
    """Keep this many of the likeliest tokens. 0 keeps all."""
    top_p: Annotated[float, Field(ge=0, le=1), Control("Top-p", SAMPLING, 0.01)] = 1.0
    """Keep the likeliest tokens that add up to this probability."""
    min_p: Annotated[float, Field(ge=0, le=1), Control("Min-p", SAMPLING, 0.01)] = 0.0
    """Drop tokens that are less than this fraction as likely as the best."""
    do_sample: Annotated[bool, Control("Sample", SAMPLING)] = True
    """Off always takes the likeliest token."""

    repetition_penalty: Annotated[float, Field(ge=0.1, le=3), Control("Repetition penalty", REPETITION, 0.01)] = 1.0
    """Above 1, tokens already in the prompt or the reply become less likely."""
    repetition_penalty_range: Annotated[int, Field(ge=0), Control("Penalty range", REPETITION)] = 0
    """How many of the latest tokens count as repetition. 0 counts all."""

    truncation_length: Annotated[int, Field(ge=0), Control("Truncation length", PROMPT)] = 0
    """Fit prompt and reply into this many tokens by dropping the prompt's start. At 0, a prompt that is too long is
    refused."""
    add_bos_token: Annotated[bool, Control("Add the start token", PROMPT)] = True
    """Begin the prompt with the model's BOS token, if it uses one."""

    seed: Annotated[int, Field(ge=-1, lt=2**64), Control("Seed", OUTPUT)] = -1
    """The same seed and settings give the same reply. -1 draws a new seed."""
    skip_special_tokens: Annotated[bool, Control("Hide special tokens", OUTPUT)] = True
    """Leave control tokens out of the reply. They still match stops."""
    stream: Annotated[bool, Control("Stream", OUTPUT)] = True
    """Give the reply as it is written. Off gives only the finished one."""

    @property
    def stops(self) -> tuple[str, ...]:
        return self.custom_stopping_strings + self.stop

    @property
    def greedy(self) -> bool:
        return not self.do_sample or self.temperature == 0

    @classmethod
    def parse(cls, values: Mapping[str, Any]) -> Self:
        """Validate, with one readable message for all mistakes. None stands for the default."""
        given = {name: value for name, value in values.items() if value is not None}
        for name in given.keys() & UNSUPPORTED.keys():
            if not _is_neutral(value := given.pop(name), UNSUPPORTED[name]):
                raise InputError(f"{name} is not supported: it can only be {UNSUPPORTED[name]!r}, not {value!r}.")
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            raise InputError(" ".join(map(_explain, error.errors()))) from None

    def as_fields(self) -> dict[str, Any]:
        """The values as a user would type them, which is also how extensions expect them."""
        values = self.model_dump(mode="json")
        return values | {"custom_stopping_strings": format_stop_field(self.custom_stopping_strings)}


def controls() -> dict[str, Control]:
    """The settings that the page shows."""
    fields = Settings.model_fields.items()
    return {name: item for name, field in fields for item in field.metadata if isinstance(item, Control)}


def is_setting(name: object) -> bool:
    return name in Settings.model_fields or name in UNSUPPORTED


def known_settings(values: Mapping[str, Any], source: str) -> dict[str, Any]:
    """Files and clients carry keys meant for other tools. Warn of those and leave them out."""
    if unknown := [str(name) for name in values if not is_setting(name)]:
        logger.warning("%s: ignoring unknown settings %r", source, unknown)
    return {name: value for name, value in values.items() if is_setting(name)}


def _is_neutral(value: Any, neutral: object) -> bool:
    try:
        return bool(value == neutral or float(value) == neutral)
    except (TypeError, ValueError):
        return False


def _explain(problem: ErrorDetails) -> str:
    name = str(problem["loc"][0])
    if problem["type"] == "extra_forbidden":
        hints = "".join(f" Did you mean {match}?" for match in get_close_matches(name, Settings.model_fields, 1))
        return f"{name} is not a setting.{hints}"
    if problem["type"] == "value_error":
        return f"{name}: {problem['ctx']['error']}."
    return f"{problem['msg'].replace('Input', name, 1)}, not {problem['input']!r}."
