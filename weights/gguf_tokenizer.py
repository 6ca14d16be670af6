"""Rebuilds a model's tokenizer from the vocabulary in its GGUF header."""

from collections.abc import Mapping, Sequence
from typing import Any

import tokenizers
from gguf import TokenType
from tokenizers import AddedToken, Regex, decoders, models, normalizers, pre_tokenizers

from rapidmoe.protocols.errors import RapidMoEError
from rapidmoe.weights.tokenizer import Tokenizer, open_with
from rapidmoe.weights.tokenizer_config import TokenizerConfig

# The letters of scripts that have case, as DeepSeek's first tokenizer lists them.
_CASED = (
    "A-Za-z\xb5\xc0-\xd6\xd8-\xf6\xf8-\u01ba\u01bc-\u01bf\u01c4-\u0293\u0295-\u02af\u0370-\u0373\u0376\u0377"
    "\u037b-\u037d\u037f\u0386\u0388-\u038a\u038c\u038e-\u03a1\u03a3-\u03f5\u03f7-\u0481\u048a-\u052f\u0531-\u0556"
    "\u10a0-\u10c5\u13a0-\u13f5\u13f8-\u13fd\u1c90-\u1cba\u1cbd-\u1cbf\u1d00-\u1d2b\u1d6b-\u1d77\u1d79-\u1d9a"
    "\u1e00-\u1f15\u1f18-\u1f1d\u1f20-\u1f45\u1f48-\u1f4d\u1f50-\u1f57\u1f59\u1f5b\u1f5d\u1f5f-\u1f7d\u1f80-\u1fb4"
    "\u1fb6-\u1fbc\u1fbe\u1fc2-\u1fc4\u1fc6-\u1fcc\u1fd0-\u1fd3\u1fd6-\u1fdb\u1fe0-\u1fec\u1ff2-\u1ff4\u1ff6-\u1ffc"
    "\u2102\u2107\u210a-\u2113\u2115\u2119-\u211d\u2124\u2126\u2128\u212a-\u212d\u212f-\u2134\u2139\u213c-\u213f"
    "\u2145-\u2149\u214e\u2183\u2184\u2c00-\u2c7b\u2c7e-\u2ce4\u2ceb-\u2cee\u2cf2\u2cf3\ua640-\ua66d\ua680-\ua69b"
    "\ua722-\ua76f\ua771-\ua787\ua78b-\ua78e\uab70-\uabbf\ufb00-\ufb06\ufb13-\ufb17\uff21-\uff3a\uff41-\uff5a"
    "\U00010400-\U0001044f\U000104b0-\U000104d3\U000104d8-\U000104fb\U00010c80-\U00010cb2\U00010cc0-\U00010cf2"
    "\U000118a0-\U000118df\U0001e900-\U0001e943"
)

# A header only names how text is cut before merging. These are the publishers' own patterns, applied in turn.
_SPLITS = {
    "deepseek-v3": [
        r"\p{N}{1,3}",
        "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",
        r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*"
        r"|\s*[\r\n]+|\s+(?!\S)|\s+",
    ],
    "deepseek-llm": [
        r"[\r\n]",
        rf"\s?[{_CASED}]+",
        "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+",
        r"\s+$",
        "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+",
        r"\p{N}+",
    ],
    "qwen2": [
        r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
        r"|\s*[\r\n]+|\s+(?!\S)|\s+"
    ],
    # Granite's. llama.cpp cuts at digits first, which Granite's own tokenizer does not.
    "refact": [r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"],
}

# A header has room for one end token, and chat models have several.
_ENDS = ("<|im_end|>", "<|endoftext|>", "<|end_of_text|>")
_NAMED = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
_SPACE = "\u2581"


def build_tokenizer(settings: Mapping[str, Any]) -> Tokenizer:
    keys = {key.removeprefix("tokenizer.ggml."): value for key, value in settings.items()}
    tokens: list[str] = keys["tokens"]
    kinds = keys.get("token_type") or [TokenType.NORMAL] * len(tokens)
    # Unused tokens only pad the embedding. Left out, they decode to nothing.
    vocabulary = {token: index for index, token in enumerate(tokens) if kinds[index] != TokenType.UNUSED}
    named = {name: tokens[keys[key]] for name, word in _NAMED.items() if (key := f"{word}_token_id") in keys}

    if keys["model"] == "gpt2":
        native = _byte_pairs(vocabulary, keys["merges"], keys.get("pre"))
    elif keys["model"] == "llama":
        pieces = {
            token: keys["scores"][index] for token, index in vocabulary.items() if kinds[index] == TokenType.NORMAL
        }
        native = _sentence_pieces(vocabulary, pieces, named.get("unk_token"), keys.get("add_space_prefix", True))
    else:
        raise RapidMoEError(f"its kind, {keys['model']!r}, is not supported. Supported: gpt2 and llama.")
    whole = {TokenType.CONTROL: True, TokenType.UNKNOWN: True, TokenType.USER_DEFINED: False}
    native.add_tokens(
        [AddedToken(t, normalized=False, special=whole[kinds[i]]) for t, i in vocabulary.items() if kinds[i] in whole]
    )
    if keys.get("add_bos_token", keys["model"] == "llama"):
        open_with(native, named["bos_token"])

    stops = [keys[key] for word in ("eos", "eot", "eom") if (key := f"{word}_token_id") in keys]
    stops += [vocabulary[token] for token in _ENDS if token in vocabulary]
    template = settings.get("tokenizer.chat_template")
    return Tokenizer(native.to_str(), TokenizerConfig(template and str(template), named, list(dict.fromkeys(stops))))


def _byte_pairs(vocabulary: dict[str, int], merges: Sequence[str], pre: str | None) -> tokenizers.Tokenizer:
    if pre not in _SPLITS:
        raise RapidMoEError(
            f"its `tokenizer.ggml.pre` is {pre!r}, so how it cuts text is unknown. Supported: {', '.join(_SPLITS)}."
        )
    native = tokenizers.Tokenizer(models.BPE(vocabulary, [merge.partition(" ")[::2] for merge in merges]))
    if pre == "qwen2":
        native.normalizer = normalizers.NFC()
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in _SPLITS[pre]]
    native.pre_tokenizer = pre_tokenizers.Sequence(
        [*splits, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)]
    )
    native.decoder = decoders.ByteLevel()
    return native


def _sentence_pieces(
    vocabulary: dict[str, int], scores: Mapping[str, float], unknown: str | None, leading_space: bool
) -> tokenizers.Tokenizer:
    """SentencePiece joins whichever neighbours make the best-scored piece, so every way to make one is a merge."""
    merges = [
        (piece[:cut], piece[cut:])
        for piece in sorted(scores, key=lambda piece: -scores[piece])
        for cut in range(len(piece) - 1, 0, -1)
        if piece[:cut] in scores and piece[cut:] in scores
    ]
    native = tokenizers.Tokenizer(models.BPE(vocabulary, merges, unk_token=unknown, byte_fallback=True))
    opening = [normalizers.Prepend(_SPACE)] if leading_space else []
    native.normalizer = normalizers.Sequence([*opening, normalizers.Replace(" ", _SPACE)])
    native.decoder = decoders.Sequence(
        [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", len(opening), 0)]
    )
    return native
