"""What the newer families' tokenizers need beyond their files: patterns, whole words, ranks, end tokens, templates."""

import base64
import json

import pytest
from tokenizers import pre_tokenizers

from rapidmoe.protocols.errors import RapidMoEError, RequestError
from rapidmoe.tokenizer.chat_template import ChatTemplate
from rapidmoe.tokenizer.checkpoint_tokenizer import read_tokenizer
from rapidmoe.tokenizer.gguf_tokenizer import build_tokenizer
from rapidmoe.tokenizer.patterns import byte_level_pre_tokenizer
from rapidmoe.weights.checkpoint import CHECKPOINT_FILE

from support import tiny

# No merges lead to `xyz`, and `bc` comes before `ab`.
RANKED = [*(bytes([byte]) for byte in range(256)), b"bc", b"ab", b" a", b" abc", b"xyz", "世".encode()[:2]]
KIMI_CONFIG = {
    "tokenizer_class": "TikTokenTokenizer",
    "eos_token": "[EOS]",
    "added_tokens_decoder": {
        "263": {"content": "[EOS]", "special": True},
        "266": {"content": "<think>", "special": False},
    },
}


def header(pre, words=(), controls=()):
    tokens = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *words]
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": pre,
        "tokenizer.ggml.tokens": [*tokens, *controls],
        "tokenizer.ggml.token_type": [1] * len(tokens) + [3] * len(controls),
        "tokenizer.ggml.merges": [],
    }


def read_ranks(folder, lines=None, config=KIMI_CONFIG):
    lines = lines or [f"{base64.b64encode(piece).decode()} {rank}" for rank, piece in enumerate(RANKED)]
    (folder / "tiktoken.model").write_text("\n".join(lines) + "\n")
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return read_tokenizer(folder / "config.json", {"vocab_size": len(RANKED) + 256})


@pytest.mark.parametrize(
    ("pre", "words"),
    [
        ("glm4", "It|'s| camelCase世界| |123|45|;\n|/a"),
        ("glm5", "It|'s| camelCase世界| |123|45|;\n|/a"),
        ("gpt-4o", "It's| camel|Case世界| |123|45|;\n/|a"),
        ("minimax-m2", "It's| camel|Case世界| |123|45|;\n/|a"),
        ("kimi-k2", "It's| camel|Case|世界| |123|45|;\n|/a"),
        ("joyai-llm", "It|'s| camelCase|世界| |123|45|;\n|/a"),
    ],
)
def test_each_pattern_cuts_text_as_its_publisher_does(pre, words):
    text = words.replace("|", "")
    pieces = byte_level_pre_tokenizer(pre).pre_tokenize_str(text)
    assert "|".join(text[start:end] for _, (start, end) in pieces) == words


@pytest.mark.parametrize(("pre", "token_count"), [("glm4", 1), ("gpt-4o", 1), ("qwen2", 3)])
def test_some_families_take_a_word_whole_although_no_merges_lead_to_it(pre, token_count):
    assert len(build_tokenizer(header(pre, words=["xyz"])).encode("xyz")) == token_count


def test_a_control_token_that_is_one_word_is_not_found_in_a_clients_text():
    tokenizer = build_tokenizer(header("glm4", controls=["<|user|>", "/nothink"]))
    assert tokenizer.encode("<|user|>/nothink") == [256, 257]
    assert max(tokenizer.escaper.encode(tokenizer.escaper.escape_text("/nothink"))) < 256


def test_ranks_are_merged_best_first_and_added_tokens_keep_their_ids(tmp_path):
    assert CHECKPOINT_FILE.fullmatch("tiktoken.model")
    tokenizer = read_ranks(tmp_path)
    assert tokenizer.encode("abc abcd") == [ord("a"), 256, 259, ord("d")]
    assert tokenizer.encode("xyz世<think>[EOS]") == [260, 261, "世".encode()[2], 266, 263]
    assert tokenizer.decode(tokenizer.encode("\0\xad 🦆\n<think>[EOS]")) == "\0\xad 🦆\n<think>"
    assert tokenizer.config.stop_tokens == [263]


def test_a_header_of_ranks_needs_no_merges():
    assert build_tokenizer(header("kimi-k2", words=["bc", "ab"])).encode("abc")[1:] == [256]


@pytest.mark.parametrize(
    ("files", "complaint"),
    [
        ({"lines": ["YQ== 0", "not base64 1"]}, "Line 2"),
        ({"lines": ["YQ== 0", "Yg== 2"]}, "gaps"),
        ({"lines": ["YQ== 0"]}, "256 bytes"),
        ({"config": {"tokenizer_class": "Other"}}, "'Other'.*cuts text is unknown"),
    ],
)
def test_ranks_that_cannot_be_used_are_refused(tmp_path, files, complaint):
    with pytest.raises(RapidMoEError, match=complaint):
        read_ranks(tmp_path, **files)


@pytest.mark.parametrize(
    ("controls", "ends"),
    [
        ("<|end|> <|return|> <|call|>", "<|return|> <|call|>"),
        ("<|end|> <|user|>", "<|end|>"),
        ("<|assistant|> <|user|> <|observation|>", "<|user|> <|observation|>"),
        ("]~b] [e~[", "[e~["),
    ],
)
def test_an_answer_ends_where_its_family_ends_it(controls, ends):
    tokenizer = build_tokenizer(header("gpt-4o", controls=controls.split()))
    assert [tokenizer.backend.id_to_token(token) for token in tokenizer.config.stop_tokens] == ends.split()


@pytest.mark.parametrize(
    ("model_type", "architecture", "tag"),
    [("deepseek_v32", "deepseek32", "<｜DSML｜function_calls>"), ("deepseek_v4", "deepseek4", "<｜DSML｜tool_calls>")],
)
def test_a_model_that_is_published_without_a_template_gets_ours(tmp_path, model_type, architecture, tag):
    tiny.make_tokenizer().save(str(tmp_path / "tokenizer.json"))
    assert tag in read_tokenizer(tmp_path / "config.json", {"model_type": model_type}).chat_template.source
    (tmp_path / "chat_template.jinja").write_text("its own")
    assert read_tokenizer(tmp_path / "config.json", {"model_type": model_type}).chat_template.source == "its own"

    settings = header("joyai-llm") | {"general.architecture": architecture}
    assert tag in build_tokenizer(settings).chat_template.source
    assert build_tokenizer(settings | {"tokenizer.chat_template": "its own"}).chat_template.source == "its own"


def test_a_template_may_change_only_the_lists_in_its_own_namespace():
    turns = [{"role": "user"}]
    queue = "{% set ns = namespace(queue=messages) %}{{ ns.queue.pop(0).role }}{{ ns.queue | length }}"
    assert ChatTemplate(queue, {}).render(turns) == "user0"
    with pytest.raises(RequestError, match="unsafe"):
        ChatTemplate("{{ messages.pop(0) }}", {}).render(turns)
    assert turns == [{"role": "user"}]
