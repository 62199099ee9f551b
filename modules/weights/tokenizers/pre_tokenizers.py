"""How each family's byte-level BPE splits text into words, by the name that a GGUF has in `tokenizer.ggml.pre`.

The patterns are in Oniguruma's syntax. Where llama.cpp reads a model's pattern in its own way, they follow llama.cpp.
"""

from typing import Final, NamedTuple


class PreTokenizer(NamedTuple):
    patterns: tuple[str, ...]
    """Each in turn splits the words so far into its matches and the text between them."""
    ignore_merges: bool = False
    """Whether a word that is a token is taken whole."""
    adds_bos: bool = False
    """What holds if the file does not say."""


_CONTRACTION: Final = "'(?:[sStTmMdD]|[rRvV][eE]|[lL][lL])"
_LEAD: Final = r"[^\r\n\p{L}\p{N}]?"
_SPACES: Final = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_DIGIT, _THREE_DIGITS = r"\p{N}", r"\p{N}{1,3}"
# The cased letters that DeepSeek LLM lists, which no Unicode property gives exactly.
_DEEPSEEK_LETTERS: Final = (
    "A-Za-z\u00b5\u00c0-\u00d6\u00d8-\u00f6\u00f8-\u01ba\u01bc-\u01bf\u01c4-\u0293\u0295-\u02af\u0370-\u0373\u0376"
    "\u0377\u037b-\u037d\u037f\u0386\u0388-\u038a\u038c\u038e-\u03a1\u03a3-\u03f5\u03f7-\u0481\u048a-\u052f"
    "\u0531-\u0556\u10a0-\u10c5\u13a0-\u13f5\u13f8-\u13fd\u1c90-\u1cba\u1cbd-\u1cbf\u1d00-\u1d2b\u1d6b-\u1d77"
    "\u1d79-\u1d9a\u1e00-\u1f15\u1f18-\u1f1d\u1f20-\u1f45\u1f48-\u1f4d\u1f50-\u1f57\u1f59\u1f5b\u1f5d\u1f5f-\u1f7d"
    "\u1f80-\u1fb4\u1fb6-\u1fbc\u1fbe\u1fc2-\u1fc4\u1fc6-\u1fcc\u1fd0-\u1fd3\u1fd6-\u1fdb\u1fe0-\u1fec\u1ff2-\u1ff4"
    "\u1ff6-\u1ffc\u2102\u2107\u210a-\u2113\u2115\u2119-\u211d\u2124\u2126\u2128\u212a-\u212d\u212f-\u2134\u2139"
    "\u213c-\u213f\u2145-\u2149\u214e\u2183\u2184\u2c00-\u2c7b\u2c7e-\u2ce4\u2ceb-\u2cee\u2cf2\u2cf3\ua640-\ua66d"
    "\ua680-\ua69b\ua722-\ua76f\ua771-\ua787\ua78b-\ua78e\uab70-\uabbf\ufb00-\ufb06\ufb13-\ufb17\uff21-\uff3a"
    "\uff41-\uff5a\U00010400-\U0001044f\U000104b0-\U000104d3\U000104d8-\U000104fb\U00010c80-\U00010cb2"
    "\U00010cc0-\U00010cf2\U000118a0-\U000118df\U0001e900-\U0001e943"
)


def _by_letters(digits: str, letters: str = r"\p{L}") -> str:
    """Return the pattern of GPT-4's kind, where a word is a run of letters."""
    return rf"{_CONTRACTION}|{_LEAD}[{letters}]+|{digits}| ?[^\s{letters}\p{{N}}]+[\r\n]*|{_SPACES}"


def _by_case(digits: str, suffix: str = "") -> str:
    """Return the pattern of GPT-4o's kind, where a capital begins a word. llama.cpp knows the case of ASCII only."""
    upper, lower = r"[\p{L}\p{M}&&[^a-z]]", r"[\p{L}\p{M}&&[^A-Z]]"
    words = f"{_LEAD}{upper}*{lower}+{suffix}|{_LEAD}{upper}+{lower}*{suffix}"
    return rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


_GPT_2: Final = r"'(?:[stmd]|re|ve|ll)| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_GPT_4: Final = _by_letters(_THREE_DIGITS)
_HAN_AND_KANA: Final = "[\u4e00-\u9fa5\u3040-\u30ff]+"
_DEEPSEEK_3: Final = (
    rf"[!-/:-@\[-`{{-~][A-Za-z]+|[^\r\n\p{{L}}\p{{P}}\p{{S}}]?[\p{{L}}\p{{M}}]+| ?[\p{{P}}\p{{S}}]+[\r\n]*|{_SPACES}"
)
_DEEPSEEK_SCRIPTS: Final = "[\u0800-\u9fa5\uac00-\ud7ff&&\\S]+"
_DEEPSEEK_LLM: Final = (
    r"[\r\n]",
    rf"\s?[{_DEEPSEEK_LETTERS}]+",
    "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3001\u3002]+",
    r"(?<!\s)\s+\z",  # without the look-behind, a run of spaces takes quadratic time
    _DEEPSEEK_SCRIPTS,
    r"\p{N}+",
)

_FAMILIES: Final = {
    "gpt-2 phi-2 mpt olmo jais exaone4 gigachat mellum trillion granite-docling": PreTokenizer((_GPT_2,)),
    "smollm starcoder refact command-r codeshell exaone minerva-7b mellum2": PreTokenizer((_DIGIT, _GPT_2)),
    "llama-bpe llama3 llama-v3 falcon3 falcon-h1 lfm2": PreTokenizer((_GPT_4,), ignore_merges=True, adds_bos=True),
    "dbrx smaug-bpe chatglm-bpe": PreTokenizer((_GPT_4,)),
    "glm4 glm5": PreTokenizer((_GPT_4,), ignore_merges=True),
    "qwen2 deepseek-r1-qwen stablelm2 hunyuan megrez solar-open grok-2": PreTokenizer((_by_letters(_DIGIT),)),
    "qwen35": PreTokenizer((_by_letters(_DIGIT, r"\p{L}\p{M}"),)),
    "tekken pixtral": PreTokenizer((_by_case(_DIGIT),), ignore_merges=True, adds_bos=True),
    "gpt-4o llama4 minimax-m2": PreTokenizer((_by_case(_THREE_DIGITS, f"(?:{_CONTRACTION})?"),)),
    "deepseek-v3 hunyuan-dense": PreTokenizer((_THREE_DIGITS, _HAN_AND_KANA, _DEEPSEEK_3)),
    "deepseek-llm": PreTokenizer(_DEEPSEEK_LLM),
    "deepseek-coder": PreTokenizer((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _DEEPSEEK_SCRIPTS, _DIGIT)),
    "falcon": PreTokenizer((r"[\p{P}$+<=>^~|`]+", _GPT_2, "[0-9]{3}")),
}
PRE_TOKENIZERS: Final = {name: family for names, family in _FAMILIES.items() for name in names.split()}
