"""Rebuilds a model's tokenizer from the vocabulary in its GGUF header."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

import tokenizers
from gguf import TokenType
from msgspec import Meta
from tokenizers import AddedToken, Regex, decoders, models, normalizers, pre_tokenizers

from rapidmoe.protocols.errors import RapidMoEError
from rapidmoe.protocols.keys import KeyTable, Only, read_keys
from rapidmoe.tokenizer.config import TokenizerConfig
from rapidmoe.tokenizer.generation import gguf_sampling
from rapidmoe.tokenizer.tokenizer import Tokenizer, open_with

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

SPACE = "\u2581"  # SentencePiece writes a space as this character.

_PREFIX = "tokenizer.ggml."
# What a template calls each token, and what a header does. The misspelling is GGUF's own.
_NAMED = {
    "bos_token": "bos",
    "eos_token": "eos",
    "unk_token": "unknown",
    "sep_token": "seperator",
    "pad_token": "padding",
    "cls_token": "cls",
    "mask_token": "mask",
}
_SENTENCEPIECE_IDS = {"unknown": 0, "bos": 1, "eos": 2}  # These apply where a header is silent.

# As in llama.cpp, an answer ends at the tokens that a header gives these roles, and at those with these spellings.
_END_ROLES = ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")
_ENDS = ("<|im_end|>", "<|endoftext|>", "<|end_of_text|>", "<｜end▁of▁sentence｜>", "<|eot_id|>", "<|eom_id|>")
# These count only as added tokens: `</s>` is an ordinary piece of HTML in Qwen's vocabulary.
_ENDS_IF_ADDED = (
    *("</s>", "<eos>", "<|end|>", "<|eot|>", "<end_of_turn>", "<end_of_utterance>", "<EOT>", "[EOT]", "[EOS]"),
    *("<|fim_pad|>", "<fim_pad>", "<fim-pad>", "<PAD>", "[PAD]"),
    *("<|fim_repo|>", "<|repo_name|>", "<fim-repo>", "<reponame>", "<REPO>", "<|file_sep|>"),
)

# The keys that are not listed serve other kinds of tokenizer, or llama.cpp's endpoint for infilling.
_KEYS: KeyTable = {
    "model": str,
    "pre": str,
    "tokens": list[str],
    "token_type": list[int],
    "scores": list[float],
    "merges": list[str],
    "add_bos_token": bool,
    "add_space_prefix": bool,
    "metaspace.prepend_scheme": Literal["always", "first", "never"],
    "normalizer.nfc": bool,
    **{f"{role}_token_id": Annotated[int, Meta(ge=0)] for role in (*_NAMED.values(), *_END_ROLES)},
    "add_eos_token": Only(False),
    "suppress_tokens": Only(),
}
_BYTE_PAIR_KEYS: KeyTable = {"add_space_prefix": Only(False), "metaspace.prepend_scheme": Only("never")}
_TEMPLATE_KEYS: KeyTable = {"chat_template": str, "chat_template.tool_use": str}
# Tokens of these types are matched whole. Each says whether they are special, and so left out of decoded text.
_ADDED_TYPES = {TokenType.CONTROL: True, TokenType.UNKNOWN: True, TokenType.USER_DEFINED: False}


def build_tokenizer(settings: Mapping[str, Any], where: object = "the GGUF header") -> Tokenizer:
    """Returns the tokenizer, templates, end tokens and sampling defaults in a header."""
    keys = read_keys(settings, _KEYS, where, _PREFIX, strict=True)
    tokens: list[str] = keys["tokens"]
    for key in ("token_type", "scores"):
        if 0 < len(keys.get(key, ())) < len(tokens):
            raise RapidMoEError(f"In {where}, {_PREFIX}{key} has {len(keys[key])} entries for {len(tokens)} tokens.")
    kinds = keys.get("token_type") or [TokenType.NORMAL] * len(tokens)
    # Unused tokens only pad the embedding. Left out, they decode to nothing.
    vocabulary = {token: index for index, token in enumerate(tokens) if kinds[index] != TokenType.UNUSED}
    ids = _ids_by_role(keys, where)
    named = {name: tokens[ids[role]] for name, role in _NAMED.items() if role in ids}

    if keys["model"] == "gpt2":
        read_keys(settings, _BYTE_PAIR_KEYS, where, _PREFIX)
        native = _byte_pairs(vocabulary, keys, where)
    elif keys["model"] == "llama":
        pieces = {
            token: keys["scores"][index] for token, index in vocabulary.items() if kinds[index] == TokenType.NORMAL
        }
        native = _sentence_pieces(vocabulary, pieces, named.get("unk_token"), keys)
    else:
        raise RapidMoEError(f"In {where}, {_PREFIX}model {keys['model']!r} is not supported. Supported: gpt2, llama.")
    added = {token: kinds[index] for token, index in vocabulary.items() if kinds[index] in _ADDED_TYPES}
    native.add_tokens([AddedToken(token, normalized=False, special=_ADDED_TYPES[added[token]]) for token in added])
    if keys.get("add_bos_token", keys["model"] == "llama"):
        if "bos_token" not in named:
            raise RapidMoEError(f"{where} sets {_PREFIX}add_bos_token, but lacks {_PREFIX}bos_token_id.")
        open_with(native, named["bos_token"])

    stops = [ids[role] for role in _END_ROLES if role in ids]
    stops += [vocabulary[token] for token in _ENDS if token in vocabulary]
    stops += [vocabulary[token] for token in _ENDS_IF_ADDED if token in added]
    templates = read_keys(settings, _TEMPLATE_KEYS, where, "tokenizer.", strict=True)
    config = TokenizerConfig(
        chat_template=templates.get("chat_template"),
        template_tokens=named,
        stop_tokens=list(dict.fromkeys(stops)),
        tool_template=templates.get("chat_template.tool_use"),
        sampling=gguf_sampling(settings, where),
    )
    return Tokenizer(native.to_str(), config)


def mark_spaces(native: tokenizers.Tokenizer, leading_space: bool) -> None:
    """Makes a tokenizer write spaces as SentencePiece does, which may put one before the text.

    A publisher encodes each turn apart, so text that follows a control token opens with a space too. Some templates
    write that space and some do not, so there it is added only if it is missing.
    """
    native.normalizer = normalizers.Replace(" ", SPACE)
    native.pre_tokenizer = None
    if leading_space:
        # No plain space is left after the normalizer, so the first step always adds one at the start of the text.
        at_the_start = pre_tokenizers.Metaspace(" ", prepend_scheme="first", split=False)
        where_missing = pre_tokenizers.Metaspace(SPACE, prepend_scheme="always", split=False)
        native.pre_tokenizer = pre_tokenizers.Sequence([at_the_start, where_missing])


def _ids_by_role(keys: Mapping[str, Any], where: object) -> dict[str, int]:
    """Returns the ids of BOS, EOS and the like. For a minor role, an id past the vocabulary means none."""
    count = len(keys["tokens"])
    ids = dict(_SENTENCEPIECE_IDS) if keys["model"] == "llama" else {}
    ids |= {key.removesuffix("_token_id"): index for key, index in keys.items() if key.endswith("_token_id")}
    for role in ("bos", "eos"):
        if ids.get(role, 0) >= count:
            raise RapidMoEError(f"In {where}, {_PREFIX}{role}_token_id is not among the {count} tokens.")
    return {role: index for role, index in ids.items() if index < count}


def _byte_pairs(vocabulary: dict[str, int], keys: Mapping[str, Any], where: object) -> tokenizers.Tokenizer:
    if (pre := keys.get("pre")) not in _SPLITS:
        raise RapidMoEError(
            f"In {where}, {_PREFIX}pre is {pre!r}, so how it cuts text is unknown. Supported: {', '.join(_SPLITS)}."
        )
    native = tokenizers.Tokenizer(models.BPE(vocabulary, [merge.partition(" ")[::2] for merge in keys["merges"]]))
    if keys.get("normalizer.nfc", pre == "qwen2"):
        native.normalizer = normalizers.NFC()
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in _SPLITS[pre]]
    native.pre_tokenizer = pre_tokenizers.Sequence(
        [*splits, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)]
    )
    native.decoder = decoders.ByteLevel()
    return native


def _sentence_pieces(
    vocabulary: dict[str, int], scores: Mapping[str, float], unknown: str | None, keys: Mapping[str, Any]
) -> tokenizers.Tokenizer:
    """SentencePiece joins whichever neighbours make the best-scored piece, so every way to make one is a merge."""
    merges = [
        (piece[:cut], piece[cut:])
        for piece in sorted(scores, key=lambda piece: -scores[piece])
        for cut in range(len(piece) - 1, 0, -1)
        if piece[:cut] in scores and piece[cut:] in scores
    ]
    native = tokenizers.Tokenizer(models.BPE(vocabulary, merges, unk_token=unknown, byte_fallback=True))
    if scheme := keys.get("metaspace.prepend_scheme"):  # The converter copied it from the publisher's tokenizer.json.
        leading_space = scheme != "never"
        native.pre_tokenizer = pre_tokenizers.Metaspace(SPACE, prepend_scheme=scheme, split=False)
    else:
        leading_space = keys.get("add_space_prefix", True)
        mark_spaces(native, leading_space)
    strip = decoders.Strip(" ", left=1 if leading_space else 0)
    native.decoder = decoders.Sequence([decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse(), strip])
    return native
