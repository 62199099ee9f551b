"""Seeded random texts of the kinds on which tokenizers differ."""

import random

_WORDS = (
    "the The THE camelCase HTMLParser snake_case x I'm I'M it's IT'S we'Ll they've 're 'd ' don’t /path/to "
    "<b> </s> 1 12 123 1234 1234567 3.14 1,000 ½ ² Ⅷ ٣٤٥٦ ४२ １２３４ Éé ÉÉé ǅ µ ß İ "
    "e\u0301 \u0301 Привет ПРИВЕТ Ελλάδα مرحبا שלום नमस्ते ক্ষ "
    "สวัสดี ქართ 你好 世界。 こんにちは カタカナ ー 한국어 Ａｂ ！ "
    "、 “ ” … — 𐐀𐐨 𝒜 🚀 👩\u200d👩\u200d👧 ❤\ufe0f 🇫🇷 € © ▁ ▁▁ Ġ "
    '. , ! ?! ... -- == => $ + ^ ~ | ` \\ / // ( ) [ ] { } # @ _ " ; : \u200b \ufeff \u00ad \ufffd \ue000 '
)
_SPACES = (" ", " ", " ", "  ", " " * 7, " " * 37, "\t", "\n", "\n\n", "\n" * 33, "\r\n", "\r", " \n ")
_RARE = "\v\f\x00\x04\x1c\x7f\x85\xa0\u1680\u2003\u2028\u202f\u3000"


def varied_texts(count, added=(), seed=0):
    """`added` are a vocabulary's own added tokens, which are mixed in whole and cut."""
    chance = random.Random(seed)
    kinds = [_WORDS.split()] * 4 + [_SPACES] * 2 + [_RARE]
    if added:
        kinds.append([*added, *(name[:-1] for name in added)])
    return ["".join(chance.choice(chance.choice(kinds)) for _ in range(chance.randrange(24))) for _ in range(count)]
