"""Every generation setting, declared once. The page's panel, presets, the APIs and docs/settings.md derive from it."""

import json
import logging
import math
import re
import reprlib
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from typing import Annotated, Any, Final, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError
from pydantic_core import ErrorDetails

from modules.core.limits import LONGEST_SETTING, MOST_BEAMS, MOST_CHOICES, MOST_LOGPROBS, require_at_most
from modules.core.setting_types import (
    Biases,
    Choices,
    LiteralStops,
    Names,
    QuotedStops,
    QuotedStrings,
    Schema,
    TokenIds,
)
from modules.core.stop_field import format_stop_field
from modules.errors import InputError

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Control:
    """How a setting appears on the page. A `step` makes it a slider. Presets set the topics in PRESET_TOPICS."""

    label: str
    topic: str
    step: float | None = None
    prominent: bool = False
    example: str = ""


SAMPLING, MORE, REPETITION, BEAMS = "Sampling", "More samplers", "Repetition", "Beams"
BANS, STOPPING, PROMPT, OUTPUT = "Bans", "Stopping", "Prompt", "Output"
CONSTRAINTS = "Constraints"
PRESET_TOPICS: Final = (SAMPLING, MORE, REPETITION, BEAMS)


CONSTRAINT_NAMES: Final = ("json_schema", "regex", "grammar_string", "choices")
_QUOTED: Final = ("custom_stopping_strings", "banned_strings", "dry_sequence_breakers")

# Other tools' settings that would change the reply, with the value at which each does nothing.
UNSUPPORTED: Final[Mapping[str, object]] = {
    "adaptive_target": 0,
    "encoder_repetition_penalty": 1,
    "guidance_scale": 1,
    "negative_prompt": "",
    "penalty_alpha": 0,
}
# Other tools turn these off with a negative number, and the second kind with 0 too.
_OFF_BELOW_ZERO: Final = (
    *("top_k", "top_n_sigma", "repetition_penalty_range", "no_repeat_ngram_size", "truncation_length", "seed"),
    *("min_length", "adaptive_target"),
)
_OFF_FROM_ZERO: Final = ("repetition_penalty", "encoder_repetition_penalty", "guidance_scale", "num_beams")
# Settings that do nothing unless one of some others is on.
SWITCHES: Final[Mapping[str, Sequence[str]]] = {
    **dict.fromkeys(("dynatemp_low", "dynatemp_high", "dynatemp_exponent"), ("dynamic_temperature",)),
    **dict.fromkeys(("dry_base", "dry_allowed_length", "dry_sequence_breakers"), ("dry_multiplier",)),
    **dict.fromkeys(("mirostat_tau", "mirostat_eta"), ("mirostat_mode",)),
    **dict.fromkeys(("length_penalty", "early_stopping"), ("num_beams",)),
    **dict.fromkeys(("constraint_trigger", "reply_so_far", "tool_grammar"), CONSTRAINT_NAMES),
    "smoothing_curve": ("smoothing_factor",),
    "xtc_threshold": ("xtc_probability",),
    "penalty_decay": ("frequency_penalty",),
    "no_repeat_ngram_reply_only": ("no_repeat_ngram_size",),
    "repetition_penalty_range": ("repetition_penalty", "presence_penalty", "frequency_penalty", "dry_multiplier"),
}
_ZERO_WHILE_OFF: Final = ("dry_base", "dry_allowed_length", "smoothing_curve")  # in other tools, and below our range
UNLIMITED: Final = 2**31 - 1  # the reply length that a negative one stands for


class Settings(BaseModel):
    """The generation settings.

    The defaults are neutral: no penalty, no truncating sampler, and nothing from the checkpoint.
    """

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True)

    temperature: Annotated[float, Field(ge=0, le=5), Control("Temperature", SAMPLING, 0.01, prominent=True)] = 1.0
    """Higher is more varied. 0 always takes the likeliest token."""
    max_new_tokens: Annotated[int, Field(ge=0), Control("Reply length", STOPPING, prominent=True)] = 512
    """The most tokens that a reply may have. -1 leaves it to the context."""
    custom_stopping_strings: Annotated[QuotedStops, Control("Stopping strings", STOPPING, prominent=True)] = ()
    r"""The reply ends before any of these. Quote each one: `"\n", "###", "Alice:"`."""
    stop: LiteralStops = ()
    """More stops, as OpenAI's API takes them: one literal text or a list."""
    stopping_strings: LiteralStops = ()
    """The same as `stop`, under text-generation-webui's name."""

    top_k: Annotated[int, Field(ge=0), Control("Top-k", SAMPLING)] = 0
    """Keep this many of the likeliest tokens. 0 keeps all."""
    top_p: Annotated[float, Field(ge=0, le=1), Control("Top-p", SAMPLING, 0.01)] = 1.0
    """Keep the likeliest tokens that add up to this probability."""
    min_p: Annotated[float, Field(ge=0, le=1), Control("Min-p", SAMPLING, 0.01)] = 0.0
    """Drop tokens that are less than this fraction as likely as the best."""
    do_sample: Annotated[bool, Control("Sample", SAMPLING)] = True
    """Off always takes the likeliest token."""

    typical_p: Annotated[float, Field(ge=0, le=1), Control("Typical-p", MORE, 0.01)] = 1.0
    """Keep this much probability, from the tokens that are closest to the expected surprise."""
    tfs: Annotated[float, Field(ge=0, le=1), Control("Tail-free", MORE, 0.01)] = 1.0
    """Below 1, drop the flat tail of the probabilities."""
    top_a: Annotated[float, Field(ge=0, le=1), Control("Top-a", MORE, 0.01)] = 0.0
    """Drop tokens below this times the square of the best probability."""
    top_n_sigma: Annotated[float, Field(ge=0, le=10), Control("Top-n-sigma", MORE, 0.01)] = 0.0
    """Keep logits within this many standard deviations of the best. 0 keeps all."""
    epsilon_cutoff: Annotated[float, Field(ge=0, le=100), Control("Epsilon cutoff", MORE, 0.01)] = 0.0
    """Drop tokens below this probability, in units of 0.0001."""
    eta_cutoff: Annotated[float, Field(ge=0, le=100), Control("Eta cutoff", MORE, 0.01)] = 0.0
    """Like the epsilon cutoff and in its units, but gentler when the model is unsure."""
    dynamic_temperature: Annotated[bool, Control("Dynamic temperature", MORE)] = False
    """In place of the temperature, use one that rises with the model's doubt."""
    dynatemp_low: Annotated[float, Field(ge=0, le=5), Control("Dynamic low", MORE, 0.01)] = 1.0
    """The dynamic temperature when the model is certain."""
    dynatemp_high: Annotated[float, Field(ge=0, le=5), Control("Dynamic high", MORE, 0.01)] = 1.0
    """The dynamic temperature when all tokens are equally likely."""
    dynatemp_exponent: Annotated[float, Field(ge=0, le=10), Control("Dynamic exponent", MORE, 0.01)] = 1.0
    """Above 1, the dynamic temperature stays low for longer."""
    smoothing_factor: Annotated[float, Field(ge=0, le=10), Control("Smoothing factor", MORE, 0.01)] = 0.0
    """Quadratic sampling: evens out the best tokens and sinks the rest. 0 is off."""
    smoothing_curve: Annotated[float, Field(ge=1, le=10), Control("Smoothing curve", MORE, 0.01)] = 1.0
    """Above 1, quadratic sampling sinks the tail faster."""
    xtc_probability: Annotated[float, Field(ge=0, le=1), Control("XTC probability", MORE, 0.01)] = 0.0
    """How often to drop all likely tokens but the least likely of them."""
    xtc_threshold: Annotated[float, Field(ge=0, le=1), Control("XTC threshold", MORE, 0.01)] = 0.1
    """The probability from which XTC counts a token as likely."""
    mirostat_mode: Annotated[int, Field(ge=0, le=2, multiple_of=2), Control("Mirostat", MORE, 2)] = 0
    """2 turns on Mirostat 2, which holds the text's surprise steady. 0 is off."""
    mirostat_tau: Annotated[float, Field(ge=0, le=20), Control("Mirostat tau", MORE, 0.1)] = 5.0
    """The surprise that Mirostat aims for, in bits a token."""
    mirostat_eta: Annotated[float, Field(ge=0, le=1), Control("Mirostat eta", MORE, 0.01)] = 0.1
    """How fast Mirostat adapts."""
    temperature_last: Annotated[bool, Control("Temperature last", MORE)] = False
    """Apply the temperature after the samplers that drop tokens."""
    sampler_priority: Annotated[Names, Control("Sampler order", MORE)] = ()
    """Names of samplers, separated by commas or lines. The rest follow in the usual order."""

    repetition_penalty: Annotated[float, Field(ge=0.1, le=3), Control("Repetition penalty", REPETITION, 0.01)] = 1.0
    """Above 1, tokens already in the prompt or the reply become less likely."""
    repetition_penalty_range: Annotated[int, Field(ge=0), Control("Penalty range", REPETITION)] = 0
    """How many of the latest tokens the penalties and DRY look at. 0 means all."""
    presence_penalty: Annotated[float, Field(ge=-2, le=2), Control("Presence penalty", REPETITION, 0.01)] = 0.0
    """Taken from the logit of each token that is already in the reply."""
    frequency_penalty: Annotated[float, Field(ge=-2, le=2), Control("Frequency penalty", REPETITION, 0.01)] = 0.0
    """Taken from a token's logit for each time that it is in the reply."""
    penalty_decay: Annotated[float, Field(ge=0, le=1), Control("Frequency decay", REPETITION, 0.001)] = 1.0
    """Each step multiplies the frequency penalty's counts by this. RWKV's own tools use 0.996."""
    dry_multiplier: Annotated[float, Field(ge=0, le=5), Control("DRY multiplier", REPETITION, 0.01)] = 0.0
    """Penalise tokens that would go on repeating earlier text. 0.8 is usual, and 0 is off."""
    dry_base: Annotated[float, Field(ge=1, le=8), Control("DRY base", REPETITION, 0.01)] = 1.75
    """DRY's penalty grows by this factor with each repeated token."""
    dry_allowed_length: Annotated[int, Field(ge=1), Control("DRY allowed length", REPETITION)] = 2
    """The longest repeat, in tokens, that DRY leaves alone."""
    dry_sequence_breakers: Annotated[QuotedStrings, Control("DRY breakers", REPETITION)] = ("\n", ":", '"', "*")
    """A token with one of these in it ends a repeat. Quote each one."""
    no_repeat_ngram_size: Annotated[int, Field(ge=0, le=100), Control("No-repeat size", REPETITION)] = 0
    """Never repeat a run of this many tokens. An end-of-turn token is always allowed. 0 is off."""
    no_repeat_ngram_reply_only: Annotated[bool, Control("No-repeat ignores the prompt", REPETITION)] = False
    """Let the reply repeat runs of the prompt, though not its own."""

    banned_strings: Annotated[QuotedStrings, Control("Banned phrases", BANS)] = ()
    """The model takes these back and writes something else, in any letter case. Quote each one."""
    custom_token_bans: Annotated[TokenIds, Control("Banned token ids", BANS)] = ()
    """Ids that are never chosen, separated by commas."""
    logit_bias: Biases = Field(default={})
    """Amounts to add to the logits of token ids, such as `{"198": -5}`."""
    ban_eos_token: Annotated[bool, Control("Never end by itself", BANS)] = False
    """Ban the tokens that end a reply."""
    min_length: Annotated[int, Field(ge=0), Control("Minimum length", BANS)] = 0
    """Until the reply has this many tokens, the model cannot end it and no stop counts."""

    num_beams: Annotated[int, Field(ge=1, le=MOST_BEAMS), Control("Beams", BEAMS, 1)] = 1
    """Above 1, search for the likeliest reply. Nothing is drawn at random, and the reply comes at the end."""
    length_penalty: Annotated[float, Field(ge=-10, le=10), Control("Length penalty", BEAMS, 0.1)] = 1.0
    """A beam's score is divided by its length to this power, so higher favours longer replies."""
    early_stopping: bool | Literal["never"] = False
    """As in transformers: `true` ends the search once `num_beams` beams have finished."""

    json_schema: Annotated[Schema, Control("JSON schema", CONSTRAINTS, example='{"type": "object"}')] = None
    """The reply is JSON that fits this schema."""
    regex: Annotated[str, Control("Regular expression", CONSTRAINTS, example=r"\d{4}-\d\d-\d\d")] = ""
    """The whole reply matches this regular expression."""
    grammar_string: Annotated[str, Control("Grammar", CONSTRAINTS, example='root ::= "a" [0-9]+')] = ""
    """The reply follows this GBNF or Lark grammar."""
    choices: Annotated[Choices | None, Control("Choices", CONSTRAINTS, example='"yes", "no"')] = None
    """The reply is one of these. Quote each one."""
    constraint_trigger: Annotated[str, Control("Constraint trigger", CONSTRAINTS, example="</think>")] = ""
    """The constraint waits for this text, such as `</think>`, and applies to what follows."""
    forced_prefix: Annotated[str, Control("Forced prefix", CONSTRAINTS, example="Answer:")] = ""
    """The reply begins with this."""
    tool_grammar: str = ""
    """A grammar of tool calls, which a reply may follow in place of its constraint. A chat with tools sets it."""
    reply_so_far: str = ""
    """If the prompt ends with the start of the reply, that text. Stops, banned phrases, the constraint and the forced
    prefix go on from it."""
    reply_format: str = "text"
    """With `chat`, stops skip the reasoning. With `hermes`, `mistral` or `llama`, they also skip tool calls in that
    format. A chat sets it."""

    truncation_length: Annotated[int, Field(ge=0), Control("Truncation length", PROMPT)] = 0
    """Fit prompt and reply into this many tokens by dropping the prompt's start. At 0, a prompt that is too long is
    refused."""
    add_bos_token: Annotated[bool, Control("Add the start token", PROMPT)] = True
    """Begin the prompt with the model's BOS token, if it uses one."""
    token_healing: bool = False
    """Where the prompt may end inside a token, let the model choose that token anew among those that begin so. It is
    left out with a constraint, a forced prefix, filters or beams."""

    seed: Annotated[int, Field(ge=-1, le=2**64 - 1), Control("Seed", OUTPUT)] = -1
    """The same seed and settings give the same reply. -1 draws a new seed."""
    skip_special_tokens: Annotated[bool, Control("Hide special tokens", OUTPUT)] = True
    """Leave control tokens out of the reply. They still match stops."""
    stream: Annotated[bool, Control("Stream", OUTPUT)] = True
    """Give the reply as it is written. Off gives only the finished one."""
    logprobs: Annotated[int | None, Field(ge=0, le=MOST_LOGPROBS)] = None
    """Report each token's log-probability, with this many of the likeliest alternatives."""
    prompt_logprobs: bool = False
    """Report those of the prompt's tokens too. None of the prompt can then be reused."""
    n: Annotated[int, Field(ge=1, le=MOST_CHOICES)] = 1
    """How many replies to write for each prompt, in Python and the OpenAI API."""

    def adding_stops(self, *stops: str) -> Self:
        return self.model_copy(update={"stop": (*self.stop, *stops)})

    def going_on(self, text: str) -> Self:
        """Return the settings for the rest of a reply that begins with this text."""
        return self.model_copy(update={"reply_so_far": text})

    def changed(self, changes: Mapping[str, Any]) -> Self:
        """Return a copy with these values, checked anew."""
        return self.parse(self.model_dump() | dict(changes))

    def without(self, *names: str) -> Self:
        return self.model_copy(update={name: Settings.model_fields[name].default for name in names})

    @property
    def unwritten_prefix(self) -> str:
        written, prefixes = (
            self.reply_so_far,
            (self.forced_prefix, self.forced_prefix.lstrip()),
        )  # a chat trims its reply
        return next((prefix.removeprefix(written) for prefix in prefixes if prefix.startswith(written)), "")

    def is_on(self, name: str) -> bool:
        """Whether it differs from its default, which is neutral."""
        return bool(getattr(self, name) != Settings.model_fields[name].default)

    def draw_seed(self) -> int:
        """Return the seed, or draw one that is small enough to pass through JavaScript and be typed back in."""
        return secrets.randbits(31) if self.seed == -1 else self.seed

    @property
    def constraints(self) -> dict[str, Any]:
        """The constraints that are set, by name. An empty schema is one: it allows any JSON."""
        return {name: value for name in CONSTRAINT_NAMES if (value := getattr(self, name)) not in (None, "")}

    @property
    def stops(self) -> tuple[str, ...]:
        return self.custom_stopping_strings + self.stop + self.stopping_strings

    @property
    def greedy(self) -> bool:
        return not self.do_sample or self.temperature == 0

    @classmethod
    def parse(cls, values: Mapping[str, Any]) -> Self:
        """Validate, with one readable message for all mistakes. None stands for the default."""
        given = {name: value for name, value in values.items() if value is not None}
        for name, value in given.items():
            if isinstance(value, str):  # before it is parsed
                require_at_most(name, len(value), LONGEST_SETTING, "characters")
        given |= _switched_off(given)
        for name in given.keys() & UNSUPPORTED.keys():
            if not _is_neutral(value := given.pop(name), UNSUPPORTED[name]):
                raise InputError(
                    f"{name} is not supported: it can only be {UNSUPPORTED[name]!r}, not {reprlib.repr(value)}."
                )
        try:
            settings = cls.model_validate(given)
        except ValidationError as error:
            problems = {problem["loc"][:1]: problem for problem in reversed(error.errors())}
            raise InputError(" ".join(map(_explain, reversed(problems.values())))) from None
        for name in given:
            value = getattr(settings, name)
            text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
            require_at_most(name, len(text), LONGEST_SETTING, "characters")
            if re.search("[\ud800-\udfff]", text):
                raise InputError(f"{name} holds half of a surrogate pair.")
        if len(settings.constraints) > 1:
            raise InputError(f"A reply can have one constraint, not {' and '.join(settings.constraints)}.")
        return settings

    def as_fields(self) -> dict[str, Any]:
        """Return the values as a user would type them, which is also how extensions expect them."""
        quoted = {name: format_stop_field(getattr(self, name)) for name in _QUOTED}
        listed = {name: ", ".join(map(str, getattr(self, name))) for name in ("sampler_priority", "custom_token_bans")}
        exact = {"seed": str(self.seed)} if self.seed > 2**53 else {}  # JavaScript would round it
        return self.model_dump(mode="json") | quoted | listed | exact


def controls() -> dict[str, Control]:
    """Return the settings that the page shows."""
    fields = Settings.model_fields.items()
    return {name: item for name, field in fields for item in field.metadata if isinstance(item, Control)}


def is_setting(name: object) -> bool:
    return name in Settings.model_fields or name in UNSUPPORTED


def known_settings(values: Mapping[str, Any], source: str) -> dict[str, Any]:
    """Drop the keys that are no settings of ours, with a warning. Files carry keys meant for other tools."""
    if unknown := [str(name) for name in values if not is_setting(name)]:
        logger.warning("%s: ignoring unknown settings %r", source, unknown)
    return {name: value for name, value in values.items() if is_setting(name)}


def _switched_off(given: Mapping[str, Any]) -> dict[str, Any]:
    """Return our own values for those that mean "off" in other tools."""
    neutral = {name: field.default for name, field in Settings.model_fields.items()} | dict(UNSUPPORTED)
    numbers = {name: _as_number(value) for name, value in given.items()}
    idle = [name for name in _ZERO_WHILE_OFF if not any(numbers.get(switch) for switch in SWITCHES[name])]
    off = [name for name in _OFF_BELOW_ZERO if numbers.get(name, 0) < 0]
    off += [name for name in (*_OFF_FROM_ZERO, *idle) if numbers.get(name) == 0]
    if numbers.get("guidance_scale") in (0, 1):
        off.append("negative_prompt")
    length = {"max_new_tokens": UNLIMITED} if numbers.get("max_new_tokens", 0) < 0 else {}
    return {name: neutral[name] for name in off} | length


def _as_number(value: Any) -> float:
    try:
        return float(value)
    except (TypeError, ValueError, OverflowError):
        return math.nan


def _is_neutral(value: Any, neutral: object) -> bool:
    return bool(value == neutral or _as_number(value) == neutral)


def _explain(problem: ErrorDetails) -> str:
    name = str(problem["loc"][0]) if problem["loc"] else "A setting's name"
    if problem["type"] == "extra_forbidden":
        hints = "".join(f" Did you mean {match}?" for match in get_close_matches(name, Settings.model_fields, 1))
        return f"{name} is not a setting.{hints}"
    if problem["type"] == "value_error":
        return f"{name}: {str(problem['ctx']['error']).removesuffix('.')}."
    expected = problem["msg"].partition(",")[0].replace("Input", name, 1)
    return f"{expected if name in expected else f'{name}: {expected}'}, not {reprlib.repr(problem['input'])}."
