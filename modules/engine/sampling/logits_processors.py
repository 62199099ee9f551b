"""The table of samplers, by their names in `sampler_priority`, and in their default order."""

from collections.abc import Callable, Mapping
from typing import Final, NamedTuple

from modules.engine.sampling.candidates import Candidates
from modules.engine.sampling.processors import dry, penalties, temperature, truncation, xtc
from modules.engine.sampling.step import SamplingStep


class LogitsProcessor(NamedTuple):
    """A sampler, and when it runs."""

    apply: Callable[[Candidates, SamplingStep], None]
    switch: str
    """The setting that turns it on, by differing from its default."""
    when_greedy: bool = False
    """Whether it also runs in greedy decoding."""


LOGITS_PROCESSORS: Final[Mapping[str, LogitsProcessor]] = {
    "repetition_penalty": LogitsProcessor(penalties.repetition_penalty, switch="repetition_penalty", when_greedy=True),
    "presence_penalty": LogitsProcessor(penalties.presence_penalty, switch="presence_penalty", when_greedy=True),
    "frequency_penalty": LogitsProcessor(penalties.frequency_penalty, switch="frequency_penalty", when_greedy=True),
    "dry": LogitsProcessor(dry.dry, switch="dry_multiplier", when_greedy=True),
    "top_n_sigma": LogitsProcessor(truncation.top_n_sigma, switch="top_n_sigma"),
    "temperature": LogitsProcessor(temperature.temperature, switch="temperature"),
    "dynamic_temperature": LogitsProcessor(temperature.dynamic_temperature, switch="dynamic_temperature"),
    "quadratic_sampling": LogitsProcessor(temperature.quadratic_sampling, switch="smoothing_factor"),
    "top_k": LogitsProcessor(truncation.top_k, switch="top_k"),
    "top_p": LogitsProcessor(truncation.top_p, switch="top_p"),
    "typical_p": LogitsProcessor(truncation.typical_p, switch="typical_p"),
    "epsilon_cutoff": LogitsProcessor(truncation.epsilon_cutoff, switch="epsilon_cutoff"),
    "eta_cutoff": LogitsProcessor(truncation.eta_cutoff, switch="eta_cutoff"),
    "tfs": LogitsProcessor(truncation.tfs, switch="tfs"),
    "top_a": LogitsProcessor(truncation.top_a, switch="top_a"),
    "min_p": LogitsProcessor(truncation.min_p, switch="min_p"),
    "mirostat": LogitsProcessor(truncation.mirostat, switch="mirostat_mode"),
    "xtc": LogitsProcessor(xtc.xtc, switch="xtc_probability"),
}
