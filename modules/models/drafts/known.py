"""The small models that are known to draft well, and for which families."""

from typing import Final, NamedTuple

from modules.models.drafts.profile import Profile


class KnownDraft(NamedTuple):
    repository: str
    weight_count: int
    architectures: tuple[str, ...]
    """Those of its family, whose vocabulary it shares."""
    vocabularies: range
    """The sizes to which the family pads that vocabulary."""
    layers: int
    width: int
    is_coder: bool = False
    is_gated: bool = False
    """Whether downloading it needs a login. It is then used if it is here, but never fetched."""

    def is_relative(self, model: Profile) -> bool:
        return model.architecture in self.architectures and model.vocabulary in self.vocabularies

    def is_same(self, model: Profile) -> bool:
        """Whether a model is this one in any format, or a fine-tune of it."""
        return model.is_decoder and self.is_relative(model) and (model.layers, model.width) == (self.layers, self.width)


_QWEN: Final = range(151_643, 152_065)
_QWEN2: Final = KnownDraft(
    "Qwen/Qwen2.5-0.5B-Instruct", 494_000_000, ("qwen2", "qwen2moe"), _QWEN, layers=24, width=896
)
_FAMILIES: Final = (
    _QWEN2._replace(repository="Qwen/Qwen2.5-Coder-0.5B-Instruct", is_coder=True),
    _QWEN2,
    KnownDraft("Qwen/Qwen3-0.6B", 596_000_000, ("qwen3", "qwen3moe"), _QWEN, layers=28, width=1024),
    KnownDraft(
        "meta-llama/Llama-3.2-1B-Instruct",
        1_236_000_000,
        ("llama",),
        range(128_256, 128_320),
        layers=16,
        width=2048,
        is_gated=True,
    ),
    KnownDraft(
        "google/gemma-3-270m-it",
        268_000_000,
        ("gemma3", "gemma3text"),
        range(262_144, 262_209),
        layers=18,
        width=640,
        is_gated=True,
    ),
)
_FOR_ANY_MODEL: Final = KnownDraft(
    "HuggingFaceTB/SmolLM2-135M-Instruct", 135_000_000, ("llama",), range(49_152, 49_153), layers=30, width=576
)


def drafts_for(target: Profile) -> list[KnownDraft]:
    """Return the draft models for a target, best first."""
    relatives = (draft for draft in _FAMILIES if draft.is_relative(target) and (target.is_coder or not draft.is_coder))
    return [*relatives, _FOR_ANY_MODEL] if target.is_decoder else []


def is_known_draft(name: str) -> bool:
    return any(name == draft.repository for draft in (*_FAMILIES, _FOR_ANY_MODEL))
