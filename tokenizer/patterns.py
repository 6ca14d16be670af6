"""Lists what each model family's tokenizer needs beyond its files: how it splits text, and its defaults.

This is the only tokenizer module that names a family.
"""

import json
from pathlib import Path

import tokenizers
from tokenizers import Regex, pre_tokenizers

# These are the letters of scripts that have case, as DeepSeek's first tokenizer lists them.
_CASED_LETTERS = (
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

_DEEPSEEK_V3_PATTERNS = [
    r"\p{N}{1,3}",
    "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+",
]
_GLM_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def _cased_words_pattern(restriction: str = "") -> str:
    """Matches a word with its contraction, and ends it before a capital. `restriction` narrows what a letter is."""
    upper = rf"[\p{{Lu}}\p{{Lt}}\p{{Lm}}\p{{Lo}}\p{{M}}{restriction}]"
    lower = rf"[\p{{Ll}}\p{{Lm}}\p{{Lo}}\p{{M}}{restriction}]"
    lead = r"[^\r\n\p{L}\p{N}]?"
    contraction = "(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    return f"{lead}{upper}*{lower}+{contraction}|{lead}{upper}+{lower}*{contraction}"


_O200K_PATTERN = _cased_words_pattern() + r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
_KIMI_PATTERN = (
    r"\p{Han}+|"
    + _cased_words_pattern(restriction=r"&&[^\p{Han}]")
    + r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)

# A GGUF header only names its pre-tokenizer, in `tokenizer.ggml.pre`. These are the publishers' own patterns for each
# name. They split the text one after the other, before any bytes are merged.
SPLIT_PATTERNS = {
    "deepseek-v3": _DEEPSEEK_V3_PATTERNS,
    "joyai-llm": _DEEPSEEK_V3_PATTERNS,  # Some GGUFs of DeepSeek-V4 have this name.
    "deepseek-llm": [
        r"[\r\n]",
        rf"\s?[{_CASED_LETTERS}]+",
        "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+",
        r"\s+$",
        "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+",
        r"\p{N}+",
    ],
    # Qwen2, Qwen3 and Qwen3-Next use this one.
    "qwen2": [
        r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
        r"|\s*[\r\n]+|\s+(?!\S)|\s+"
    ],
    # Qwen3.5 to 3.8 keep combining marks, such as the vowel signs of Hindi and Thai, together with their letters.
    "qwen35": [
        r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*"
        r"|\s*[\r\n]+|\s+(?!\S)|\s+"
    ],
    # Granite uses this one. llama.cpp splits at digits first, which Granite's own tokenizer does not.
    "refact": [r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"],
    "glm4": [_GLM_PATTERN],
    "glm5": [_GLM_PATTERN],
    "gpt-4o": [_O200K_PATTERN],  # gpt-oss uses this one.
    "minimax-m2": [_O200K_PATTERN],
    "kimi-k2": [_KIMI_PATTERN],
}

# The publishers of these pre-tokenizers normalize text to NFC, which older GGUF headers do not record.
NFC_BY_DEFAULT = {"qwen2", "qwen35", "minimax-m2"}
# With these pre-tokenizers, a word that is in the vocabulary is one token, even if no merges lead to it.
WHOLE_WORDS_FIRST = {"glm4", "glm5", "gpt-4o", "kimi-k2"}
# These vocabularies are tiktoken's ranks, in which a token's id is its priority. A header need not list their merges.
RANKED_BY_ID = {"kimi-k2"}
# A checkpoint with `tiktoken.model` has its pattern only in its code, which is never run. This names the pattern by
# the `tokenizer_class` in tokenizer_config.json.
PATTERN_BY_TIKTOKEN_CLASS = {"TikTokenTokenizer": "kimi-k2"}

# These models are published without a chat template, so `templates/` has one. A key is a checkpoint's `model_type` or
# a GGUF's architecture.
_TEMPLATE_FILE_BY_MODEL = {
    "deepseek_v32": "deepseek_v32.jinja",
    "deepseek32": "deepseek_v32.jinja",
    "deepseek_v4": "deepseek_v4.jinja",
    "deepseek4": "deepseek_v4.jinja",
}

# As in llama.cpp, a GGUF's answer ends at a token with one of these texts, whatever its header says.
END_TOKENS = ("<|im_end|>", "<|endoftext|>", "<|end_of_text|>", "<｜end▁of▁sentence｜>", "<|eot_id|>", "<|eom_id|>")
# These end an answer only if they are added tokens: `</s>` is an ordinary piece of HTML in Qwen's vocabulary.
END_TOKENS_IF_ADDED = (
    "</s>",
    "<eos>",
    "<|end|>",
    "<|eot|>",
    "<end_of_turn>",
    "<end_of_utterance>",
    "<EOT>",
    "[EOT]",
    "[EOS]",
    "[e~[",
    # These pad a sequence for infilling.
    "<|fim_pad|>",
    "<fim_pad>",
    "<fim-pad>",
    "<PAD>",
    "[PAD]",
    # These begin another repository or file.
    "<|fim_repo|>",
    "<|repo_name|>",
    "<fim-repo>",
    "<reponame>",
    "<REPO>",
    "<|file_sep|>",
)
# A vocabulary that has all the added tokens of a key ends an answer at each of them, and never at those of the value.
_NOT_ENDING_BY_END_TOKENS: dict[tuple[str, ...], tuple[str, ...]] = {
    ("<|user|>", "<|observation|>"): (),  # GLM ends its turn by beginning the next one.
    ("<|return|>", "<|call|>"): ("<|end|>",),  # gpt-oss writes `<|end|>` between its reasoning and its answer.
}


def byte_level_pre_tokenizer(name: str) -> pre_tokenizers.PreTokenizer:
    """Returns the pre-tokenizer of a byte-level BPE, for a name in `SPLIT_PATTERNS`."""
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in SPLIT_PATTERNS[name]]
    return pre_tokenizers.Sequence([*splits, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)])


def default_special_tokens(tokenizer_class: str) -> dict[str, str]:
    """Returns the special tokens that a tokenizer class of transformers fills in where its files name none."""
    if tokenizer_class.startswith(("Qwen2Tokenizer", "Qwen3_5Tokenizer")):
        return dict.fromkeys(("eos_token", "unk_token", "pad_token"), "<|endoftext|>")
    return {}


def default_chat_template(model: object) -> str | None:
    """Returns our own template for a `model_type` or GGUF architecture that is published without one, or else None."""
    file_name = _TEMPLATE_FILE_BY_MODEL.get(str(model))
    if file_name is None:
        return None
    return (Path(__file__).parent / "templates" / file_name).read_text(encoding="utf-8")


def correct_stop_tokens(stop_tokens: list[int], backend: tokenizers.Tokenizer) -> list[int]:
    """Returns the tokens that end an answer, once each. Some families' files list too few of them, or too many."""
    added_ids = {token.content: token_id for token_id, token in backend.get_added_tokens_decoder().items()}
    for end_tokens, not_ending in _NOT_ENDING_BY_END_TOKENS.items():
        if all(token in added_ids for token in end_tokens):
            excluded_ids = {added_ids.get(token) for token in not_ending}
            stop_tokens = [token_id for token_id in stop_tokens if token_id not in excluded_ids]
            stop_tokens += [added_ids[token] for token in end_tokens]
    return list(dict.fromkeys(stop_tokens))


def correct_split_pattern(backend: tokenizers.Tokenizer, model_type: object) -> None:
    """Gives Qwen3.5 and 3.8 their own pattern if tokenizer.json has Qwen2's, as transformers does on loading.

    Their tokenizer_config.json names Qwen2's tokenizer class, and that class writes its own pattern when it is saved.
    """
    if (
        model_type not in ("qwen3_5_moe", "qwen3_5_moe_text", "qwen4_exp", "qwen4_exp_text")
        or backend.pre_tokenizer is None
    ):
        return
    (qwen2_pattern,) = SPLIT_PATTERNS["qwen2"]
    pre_tokenizer_json = backend.pre_tokenizer.__getstate__().decode()
    if json.dumps(qwen2_pattern) in pre_tokenizer_json:
        backend.pre_tokenizer = byte_level_pre_tokenizer("qwen35")
