"""What a GGUF header says about tokens, templates and sampling."""

import json

import gguf
import pytest
from llguidance import LLTokenizer

from rapidmoe.protocols.api import Message, SamplingOptions
from rapidmoe.protocols.errors import RapidMoEError
from rapidmoe.tokenizer.gguf_tokenizer import build_tokenizer
from rapidmoe.weights.gguf_model import GgufModel

from support import ggufs, tiny

BYTE_PAIRS = {
    "tokenizer.ggml.model": "gpt2",
    "tokenizer.ggml.pre": "qwen2",
    "tokenizer.ggml.tokens": ["a", "<|endoftext|>", "<|im_end|>", "<eot>", "<think>", "</s>", "<|file_sep|>", "<p>"],
    "tokenizer.ggml.token_type": [1, 3, 3, 3, 4, 1, 4, 3],
    "tokenizer.ggml.merges": [],
    "tokenizer.ggml.eos_token_id": 2,
}
TURNS = ["the river", "a stone counts", "north light", "was slowly", "and 世界"]


@pytest.fixture(scope="module")
def sentencepiece(tmp_path_factory):
    return ggufs.train_sentencepiece(tmp_path_factory.mktemp("sentencepiece"))


def test_a_sentencepiece_vocabulary_gives_the_ids_that_sentencepiece_gives(sentencepiece):
    theirs, header = sentencepiece
    ours = build_tokenizer(header)
    for text in (tiny.words(300, 999), "  the 🦙 river\n\tstones ", " the", "", tiny.noise(50)):
        assert ours.encode(text) == theirs.encode(text, add_bos=True)
        assert ours.decode(ours.encode(text)) == text


# Mixtral's template has been published both with and without the space that SentencePiece puts before each turn.
@pytest.mark.parametrize("space", [" ", ""], ids=["spaced", "unspaced"])
def test_mixtrals_prompt_is_each_turn_encoded_apart_as_its_publisher_does(sentencepiece, space):
    theirs, header = sentencepiece
    template = (
        "{{ bos_token }}{% for message in messages %}{% if message.role == 'user' %}"
        f"{space}[INST] {{{{ message.content }}}} [/INST]"
        "{% else %} {{ message.content }}{{ eos_token }}{% endif %}{% endfor %}"
    )
    messages = []
    expected = [theirs.bos_id()]
    for number, text in enumerate(TURNS):
        messages.append(Message("assistant" if number % 2 else "user", text))
        expected += theirs.encode(text, add_eos=True) if number % 2 else theirs.encode(f"[INST] {text} [/INST]")
    assert build_tokenizer(header | {"tokenizer.chat_template": template}).encode_chat(messages) == expected


def test_a_grammar_sees_no_space_that_the_text_lacks(sentencepiece):
    ours = build_tokenizer(sentencepiece[1])
    guide = LLTokenizer(ours.definition, 350, ours.config.stop_tokens)
    for text in ("the river", " the river"):
        assert guide.decode_bytes(guide.tokenize_str(text)) == text.encode()


@pytest.mark.parametrize(
    ("key", "value", "options"),
    [
        ("add_space_prefix", False, {"add_prefix_space": False}),
        ("metaspace.prepend_scheme", "first", {"legacy": False}),
        ("metaspace.prepend_scheme", "always", {"legacy": True}),
        ("metaspace.prepend_scheme", "never", {"add_prefix_space": False}),
    ],
)
def test_a_header_that_says_where_spaces_go_gives_transformers_ids(sentencepiece, key, value, options):
    from transformers import LlamaTokenizer

    ours = build_tokenizer(sentencepiece[1] | {f"tokenizer.ggml.{key}": value})
    model = json.loads(ours.definition)["model"]
    theirs = LlamaTokenizer(model["vocab"], list(map(tuple, model["merges"])), **options)
    text = "the river</s>stone</s> north"
    assert ours.encode(text, add_special_tokens=False) == theirs.encode(text, add_special_tokens=False)


def test_sentencepieces_usual_ids_apply_where_a_header_names_none(sentencepiece):
    theirs, header = sentencepiece
    ours = build_tokenizer({key: value for key, value in header.items() if not key.endswith("_token_id")})
    assert ours.encode("the") == theirs.encode("the", add_bos=True)
    assert ours.config.stop_tokens == [theirs.eos_id()]


def test_an_answer_ends_at_every_end_token_but_not_at_ordinary_text():
    tokenizer = build_tokenizer(BYTE_PAIRS | {"tokenizer.ggml.eot_token_id": 3, "tokenizer.ggml.fim_pad_token_id": 7})
    assert tokenizer.config.stop_tokens == [2, 3, 7, 1, 6]
    assert tokenizer.decode(tokenizer.encode("<think>a<|im_end|>")) == "<think>a"


@pytest.mark.parametrize(("pre", "pieces"), [("qwen2", 3), ("qwen35", 1)])
def test_only_qwen35_keeps_combining_marks_with_their_letters_and_both_normalize(pre, pieces):
    backend = build_tokenizer(BYTE_PAIRS | {"tokenizer.ggml.pre": pre}).backend
    assert len(backend.pre_tokenizer.pre_tokenize_str("नमस्ते")) == pieces
    assert backend.normalizer.normalize_str("e\u0301") == "é"


def test_sampling_defaults_and_named_templates_are_read_as_the_gguf_package_writes_them(sentencepiece, tmp_path):
    writer = gguf.GGUFWriter(tmp_path / "m.gguf", "llama")
    writer.add_sampling_temp(0.6)
    writer.add_sampling_top_k(20)
    writer.add_sampling_top_p(0.95)
    writer.add_sampling_min_p(0.05)
    writer.add_sampling_penalty_repeat(1.05)
    writer.add_sampling_mirostat(0)
    writer.add_chat_template([{"name": name, "template": name.upper()} for name in ("default", "rag", "tool_use")])
    writer.add_mask_token_id(0)
    writer.add_pad_token_id(2**32 - 1)
    written = {key: each.value for key, each in writer.kv_data[0].items()}
    config = GgufModel(ggufs.write(tmp_path / "m.gguf", "llama", sentencepiece[1] | written, {})).tokenizer().config
    assert config.sampling == SamplingOptions(
        temperature=0.6, top_k=20, top_p=0.95, min_p=0.05, repetition_penalty=1.05
    )
    assert (config.chat_template, config.tool_template) == ("DEFAULT", "TOOL_USE")
    assert config.template_tokens == {
        "bos_token": "<s>",
        "eos_token": "</s>",
        "unk_token": "<unk>",
        "mask_token": "<unk>",
    }


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("general.sampling.mirostat", 2),
        ("general.sampling.xtc_probability", 0.5),
        ("general.sampling.sequence", "temperature;top_k"),
        ("general.sampling.penalty_last_n", 64),
        ("general.sampling.temp", "0.6"),
        ("general.sampling.top_p", 1.5),
        ("tokenizer.chat_template", 5),
        ("tokenizer.chat_template.tool_use", ["a"]),
        ("tokenizer.ggml.add_eos_token", True),
        ("tokenizer.ggml.add_bos_token", "false"),
        ("tokenizer.ggml.add_bos_token", True),
        ("tokenizer.ggml.add_space_prefix", True),
        ("tokenizer.ggml.suppress_tokens", [3]),
        ("tokenizer.ggml.eos_token_id", "2"),
        ("tokenizer.ggml.eos_token_id", 99),
        ("tokenizer.ggml.tokens", [1, 2]),
        ("tokenizer.ggml.token_type", [1]),
        ("tokenizer.ggml.merges", "a b"),
    ],
)
def test_a_key_that_cannot_be_honoured_is_refused_by_name(key, value):
    with pytest.raises(RapidMoEError, match=key):
        build_tokenizer(BYTE_PAIRS | {"general.sampling.penalty_repeat": 1.1, key: value})
