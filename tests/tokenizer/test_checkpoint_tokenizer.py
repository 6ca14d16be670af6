"""What a checkpoint's small files say about tokens, templates and sampling, held to transformers."""

import json

import pytest
import tokenizers
from tokenizers.processors import TemplateProcessing

from rapidmoe.protocols.api import SamplingOptions
from rapidmoe.protocols.errors import RapidMoEError
from rapidmoe.tokenizer.patterns import byte_level_pre_tokenizer
from rapidmoe.weights.checkpoint import CHECKPOINT_FILE, Checkpoint

from support import tiny

END, ROLE, TEXT = tiny.CONTROLS
SIZE = tiny.make_tokenizer().get_vocab_size()
NAMED = [{"name": name, "template": name.upper()} for name in ("default", "rag", "tool_use")]
SAMPLE = f"the river {ROLE} stone <new> north<other>{END}"


@pytest.fixture(scope="module")
def definition():
    return tiny.make_tokenizer().to_str()


@pytest.fixture
def opened(tmp_path, definition):
    """Returns a function that writes some files over a plain checkpoint's, and opens its tokenizer."""

    def open_with_files(files, encoding="utf-8"):
        config = tiny.MODELS["mixtral"] | {"vocab_size": SIZE + 2} | files.get("config.json", {})
        for name, content in ({"tokenizer.json": definition} | files | {"config.json": config}).items():
            assert CHECKPOINT_FILE.fullmatch(name), f"{name} would not be downloaded"
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_text(content if isinstance(content, str) else json.dumps(content), encoding)
        return Checkpoint(tmp_path).tokenizer()

    return open_with_files


def transformers_tokenizer(folder):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(folder)


@pytest.mark.parametrize(
    ("settings", "others"),
    [
        ({}, {"special_tokens_map.json": {"bos_token": ROLE}}),
        ({"bos_token": TEXT}, {"special_tokens_map.json": {"bos_token": {"content": ROLE, "lstrip": False}}}),
        ({"added_tokens_decoder": {}, "sep_token": TEXT}, {"special_tokens_map.json": {"bos_token": ROLE}}),
        ({"mask_token": END, "image_token": ROLE, "extra_special_tokens": {"audio_token": "<new>"}}, {}),
        ({"additional_special_tokens": ["<new>", "<other>"]}, {}),
        ({"pad_token": "<new>", "unk_token": None}, {}),
        ({}, {"added_tokens.json": {"<other>": SIZE + 1, "<new>": SIZE}}),
        ({"added_tokens_decoder": {SIZE: {"content": "<new>", "lstrip": True, "special": True}}}, {}),
        ({"added_tokens_decoder": {1: {"content": ROLE, "rstrip": True, "special": False}}}, {}),
    ],
    ids=str,
)
def test_special_and_added_tokens_are_transformers(opened, tmp_path, settings, others):
    ours = opened({"tokenizer_config.json": settings} | others)
    theirs = transformers_tokenizer(tmp_path)
    assert ours.config.template_tokens == theirs.special_tokens_map
    assert ours.encode(SAMPLE) == theirs.encode(SAMPLE)
    assert ours.decode(ours.encode(SAMPLE)) == theirs.decode(theirs.encode(SAMPLE), skip_special_tokens=True)


def test_a_token_without_an_embedding_stays_text(opened):
    files = {"config.json": {"vocab_size": SIZE}, "tokenizer_config.json": {"pad_token": "<new>"}}
    assert max(opened(files | {"added_tokens.json": {"<other>": SIZE}}).encode(SAMPLE)) < SIZE


@pytest.mark.parametrize(
    ("stated", "others"),
    [
        (NAMED, {}),
        ({"default": "DEFAULT", "tool_use": "TOOL_USE"}, {}),
        (NAMED, {"chat_template.jinja": "FILE"}),
        ("OLD", {"chat_template.jinja": "FILE", "additional_chat_templates/tool_use.jinja": "TOOLS\r\nFILE"}),
        ("DEFAULT", {"chat_template.json": {"chat_template": "PROCESSOR"}}),
    ],
)
def test_the_templates_are_those_that_transformers_picks(opened, tmp_path, stated, others):
    ours = opened({"tokenizer_config.json": {"chat_template": stated}} | others).config
    theirs = transformers_tokenizer(tmp_path)
    assert ours.chat_template == theirs.get_chat_template()
    assert (ours.tool_template or ours.chat_template) == theirs.get_chat_template(tools=[{}])


def test_chat_template_json_serves_if_there_is_no_other_template(opened):
    assert opened({"chat_template.json": {"chat_template": "PROCESSOR"}}).config.chat_template == "PROCESSOR"


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"tokenizer_config.json": {"eos_token": TEXT}}, [0, 2]),
        ({"special_tokens_map.json": {"eos_token": {"content": ROLE}}}, [0, 1]),
        ({"generation_config.json": {"eos_token_id": [1, 2]}}, [1, 2, 0]),
        ({"generation_config.json": {"eos_token_id": None}, "config.json": {"eos_token_id": "2"}}, [2]),
    ],
)
def test_an_answer_ends_at_the_end_token_of_any_file(opened, files, expected):
    assert opened(files).config.stop_tokens == expected


def test_a_multimodal_config_keeps_its_end_tokens_sampling_and_vocabulary_size_under_text_config(opened):
    text_config = {"eos_token_id": 2, "vocab_size": SIZE, "temperature": 0.3}
    config = {"eos_token_id": None, "vocab_size": None, "text_config": text_config}
    tokenizer = opened({"config.json": config, "added_tokens.json": {"<other>": SIZE}})
    assert (tokenizer.config.stop_tokens, tokenizer.config.sampling) == ([2], SamplingOptions(temperature=0.3))
    assert max(tokenizer.encode(SAMPLE)) < SIZE
    assert opened({"config.json": config | {"eos_token_id": 1}}).config.stop_tokens == [1, 2]


@pytest.mark.parametrize("saved_pattern", ["qwen35", "qwen2"])
@pytest.mark.parametrize("tokenizer_class", ["Qwen2Tokenizer", "Qwen3_5Tokenizer"])
def test_a_qwen35_checkpoint_has_transformers_tokens(tmp_path, saved_pattern, tokenizer_class):
    text = "नमस्ते cafe\u0301<|im_end|><|audio_pad|>"
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.normalizer = tokenizers.normalizers.NFC()
    backend.pre_tokenizer = byte_level_pre_tokenizer("qwen35")
    alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    backend.train_from_iterator([text], tokenizers.trainers.BpeTrainer(initial_alphabet=alphabet, show_progress=False))
    backend.add_special_tokens(["<|endoftext|>", "<|im_end|>"])
    backend.pre_tokenizer = byte_level_pre_tokenizer(saved_pattern)
    backend.save(str(tmp_path / "tokenizer.json"))
    size = backend.get_vocab_size()
    config = {"model_type": "qwen3_5_moe", "text_config": {"eos_token_id": size - 2, "vocab_size": size + 9}}
    added = ["<|endoftext|>", "<|im_end|>", "<|audio_pad|>"]  # tokenizer.json lacks the last.
    settings = {
        "tokenizer_class": tokenizer_class,
        "add_prefix_space": False,
        "eos_token": "<|im_end|>",
        "unk_token": None,
        "added_tokens_decoder": {
            size - 2 + index: {"content": token, "special": True} for index, token in enumerate(added)
        },
        "extra_special_tokens": {"audio_token": "<|audio_pad|>"},
    }
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))

    ours = Checkpoint(tmp_path).tokenizer()
    theirs = transformers_tokenizer(tmp_path)
    assert ours.encode(text) == theirs.encode(text)
    assert len(ours.encode("नमस्ते")) == 1
    assert ours.config.template_tokens == theirs.special_tokens_map
    assert ours.config.stop_tokens == [size - 2, size - 1]


def test_add_bos_token_overrides_tokenizer_json(opened):
    plain = opened({}).encode("the river")
    settings = {"add_bos_token": True, "bos_token": {"content": ROLE}, "chat_template": "{{ bos_token }}the river"}
    tokenizer = opened({"tokenizer_config.json": settings})
    assert tokenizer.encode("the river") == tokenizer.encode_chat([]) == [1, *plain]

    native = tiny.make_tokenizer()
    native.post_processor = TemplateProcessing(single=[ROLE, "$A"], special_tokens=[(ROLE, 1)])
    files = {"tokenizer.json": native.to_str(), "tokenizer_config.json": settings | {"add_bos_token": False}}
    assert opened(files).encode("the river") == plain


def test_sampling_defaults_are_read_as_transformers_saves_them(opened, tmp_path):
    from transformers import GenerationConfig

    options = {"temperature": 0.6, "top_k": 20, "top_p": 0.95, "min_p": 0.01, "repetition_penalty": 1.05}
    GenerationConfig(do_sample=True, max_new_tokens=2048, **options).save_pretrained(tmp_path)
    assert opened({}).config.sampling == SamplingOptions(**options)


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"generation_config.json": {"do_sample": False, "temperature": 0.6}}, SamplingOptions(temperature=0)),
        ({"generation_config.json": {"top_k": -1, "top_p": "0.9"}}, SamplingOptions(top_k=0, top_p=0.9)),
        ({"config.json": {"temperature": 0.3}}, SamplingOptions(temperature=0.3)),
        ({"config.json": {"temperature": 0.3}, "generation_config.json": {}}, SamplingOptions()),
    ],
)
def test_other_ways_to_state_sampling_defaults(opened, files, expected):
    assert opened(files).config.sampling == expected


def test_every_default_of_transformers_generation_is_accepted(opened):
    from transformers import GenerationConfig

    defaults = GenerationConfig().to_dict() | GenerationConfig._get_default_generation_params()
    assert opened({"generation_config.json": defaults}).config.sampling.temperature == 0


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_may_have_a_byte_order_mark(opened, encoding):
    files = {"chat_template.jinja": "мир", "tokenizer_config.json": {"eos_token": TEXT}}
    config = opened(files, encoding).config
    assert (config.chat_template, config.stop_tokens) == ("мир", [0, 2])


@pytest.mark.parametrize(
    ("file", "key", "value"),
    [
        ("generation_config.json", "num_beams", 4),
        ("generation_config.json", "typical_p", 0.9),
        ("generation_config.json", "suppress_tokens", [5]),
        ("generation_config.json", "no_repeat_ngram_size", 3),
        ("generation_config.json", "stop_strings", ["END"]),
        ("generation_config.json", "temperature", "warm"),
        ("generation_config.json", "top_p", 95),
        ("generation_config.json", "eos_token_id", [END]),
        ("tokenizer_config.json", "add_eos_token", True),
        ("tokenizer_config.json", "add_prefix_space", True),
        ("tokenizer_config.json", "split_special_tokens", True),
        ("tokenizer_config.json", "add_bos_token", "yes"),
        ("tokenizer_config.json", "eos_token", "<missing>"),
        ("tokenizer_config.json", "bos_token", 1),
        ("tokenizer_config.json", "chat_template", [{"name": "default"}]),
        ("tokenizer_config.json", "added_tokens_decoder", {"1": {"content": "<renamed>"}}),
        ("tokenizer_config.json", "added_tokens_decoder", ["<new>"]),
        ("special_tokens_map.json", "bos_token", {"text": ROLE}),
        ("added_tokens.json", "<new>", "last"),
    ],
)
def test_a_key_that_cannot_be_honoured_is_refused_by_name(opened, file, key, value):
    with pytest.raises(RapidMoEError, match=key):
        opened({"config.json": {"vocab_size": SIZE}, file: {key: value}})
