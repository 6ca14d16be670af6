"""Files that llama.cpp made: by its converter and tools, and the vocabularies and templates in its source."""

import ctypes
import json
import os
import re
import shutil
import subprocess
import sys
import unicodedata
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch
from transformers import PreTrainedTokenizerFast, Qwen3_5Tokenizer

from rapidmoe.convert.texts import calibration_sequences
from rapidmoe.coordinator.chat.conversation import _TOOL_INSTRUCTIONS
from rapidmoe.coordinator.chat.prompt import PromptBuilder
from rapidmoe.coordinator.chat.tools import FORMATS
from rapidmoe.coordinator.chat.vocabulary import Vocabulary
from rapidmoe.coordinator.http.fields import RequestFields
from rapidmoe.coordinator.http.openai import ChatCompletions
from rapidmoe.kernels.cuda.gpu import Gpu
from rapidmoe.protocols.api import Generate, Message, Tool, ToolCall
from rapidmoe.store.gguf_store import open_store
from rapidmoe.tokenizer.config import TokenizerConfig
from rapidmoe.tokenizer.gguf_tokenizer import build_tokenizer
from rapidmoe.tokenizer.tokenizer import Tokenizer
from rapidmoe.weights.blocks import QuantMatrix
from rapidmoe.weights.gguf_model import GgufModel
from rapidmoe.weights.kinds import WEIGHT_KINDS, Kind, block_size, dequantize

from support import ggufs, parrot, published, quantized, qwen35_chat, recorded_ggufs, tiny
from support.cuda import refined_by_a_thread
from support.families import publisher_of
from support.floats import convert_quietly, kl, open_model, source_logits, transformers_logits, transformers_model
from support.launch import Server, logits
from support.llama_cpp import llama_perplexity, source_folder
from support.simulation import simulated_gpu
from support.stepping import Stepper, cpu_device, typical_kl
from support.tool_calls import read_calls

pytestmark = pytest.mark.llama_cpp

TOKENS = tiny.random_tokens(80)

# The converter names a tokenizer by a hash of its output, and knows none of ours. For some families it also looks for
# their own special tokens.
CONVERT = """
import runpy, sys
sys.path[:0] = [".", "gguf-py"]
from conversion.base import TextModel
TextModel.get_vocab_base_pre = lambda *_: "refact"
write = TextModel.write
def write_with_plain_vocabulary(self):
    self.set_vocab = self._set_vocab_gpt2
    write(self)
TextModel.write = write_with_plain_vocabulary
runpy.run_path("convert_hf_to_gguf.py", run_name="__main__")
"""


@pytest.fixture(scope="module")
def peer():
    return source_folder()


def tool(*command, **options):
    done = subprocess.run(
        [*map(str, command)], capture_output=True, text=True, errors="replace", check=False, **options
    )
    assert done.returncode == 0, done.stderr[-3000:]


def converted(peer, folder, path):
    tool(sys.executable, "-c", CONVERT, folder, "--outfile", path, "--outtype", "f32", cwd=peer)
    return path


def as_the_converter_takes_it(name, models, folder):
    """Returns a small model's checkpoint, in which some tensors may be encoded. That changes none of their values."""
    publisher = publisher_of(tiny.MODELS[name])
    if not any(map(publisher.encoder_for_llama_cpp, publisher.tensor_shapes(tiny.MODELS[name]))):
        return models[name]
    encoded = tiny.write_checkpoint(folder / "encoded", model=name)
    quantized.quantize_folder(encoded, folder, publisher.encoder_for_llama_cpp)
    return encoded


def dequantized_by_gguf(path, out):
    """The same file in F32, by the `gguf` package alone."""
    reader = gguf.GGUFReader(path)
    values = {key: field.contents() for key, field in reader.fields.items() if not key.startswith("GGUF.")}
    return ggufs.write(out, "", values, {t.name: gguf.dequantize(t.data, t.tensor_type) for t in reader.tensors})


@torch.inference_mode()
def noisy_logits(folder, weight_error):
    """From transformers, with as much noise on each matrix as a quantizer leaves."""
    model = transformers_model(folder)
    for name, weight in model.named_parameters():
        if weight.ndim > 1 and not name.endswith(("gate.weight", "router.weight")):
            weight += weight_error * weight.std() * torch.randn_like(weight)
    return model(torch.tensor([TOKENS])).logits[0]


def typical_error(found, expected):
    """Of the median row, relative to it. A few rows take another expert, as they do in any quantized model."""
    return float(((found - expected).norm(dim=1) / expected.norm(dim=1)).median())


@pytest.mark.parametrize("name", recorded_ggufs.NAMES)
def test_the_converters_gguf_gives_transformers_logits_and_has_the_recorded_header(peer, models, tmp_path, name):
    path = converted(peer, as_the_converter_takes_it(name, models, tmp_path), tmp_path / "f32.gguf")
    if os.environ.get("RECORD_HEADERS"):
        recorded_ggufs.record_path(name).write_text(recorded_ggufs.describe(path))
    expected = transformers_logits(models[name], TOKENS)
    torch.testing.assert_close(source_logits(path, TOKENS), expected, atol=3e-4, rtol=0)
    assert recorded_ggufs.describe(path) == recorded_ggufs.record_path(name).read_text()


@pytest.mark.parametrize("name", tiny.WRITTEN_AS_GGUF)
def test_converted_quantized_and_split_by_llama_cpp_a_model_gives_the_same_logits(
    peer, models, calibration, tmp_path, name
):
    expected, whole = transformers_logits(models[name], TOKENS), converted(peer, models[name], tmp_path / "f32.gguf")
    torch.testing.assert_close(source_logits(whole, TOKENS), expected, atol=3e-4, rtol=0)

    # llama.cpp knows a model without a query rank only by V2-Lite's number of layers.
    flags = ["--override-kv", "deepseek2.attention.q_lora_rank=int:0"] * (name == "deepseek_v2")
    for quant, weight_error in (("Q8_0", 0.0055), ("Q4_K_M", 0.072)):
        tool("llama-quantize", *flags, whole, rounded := tmp_path / f"{quant}.gguf", quant)
        (folder := tmp_path / quant).mkdir()
        tool("llama-gguf-split", "--split-max-tensors", 11, "--no-tensor-first-split", rounded, folder / "m")
        found = source_logits(sorted(folder.iterdir())[1], TOKENS)
        assert (
            0 < typical_error(found, expected) < 2 * typical_error(noisy_logits(models[name], weight_error), expected)
        )
        assert torch.equal(found, source_logits(dequantized_by_gguf(rounded, tmp_path / "widened.gguf"), TOKENS))
    assert {"Q4_K", "Q6_K"} <= {tensor.kind for tensor in open_model(folder).source.tensors.values()}

    with Server(folder, recipe="exact") as server, server.client() as client:
        assert typical_error(torch.tensor(logits(client, TOKENS)), found[:-1]) < 0.03
    with Server(convert_quietly(folder, tmp_path / "out", calibration)) as server, server.client() as client:
        top_k = tiny.MODELS[name]["num_experts_per_tok"]
        refined, rough = (kl(found[:-1], logits(client, TOKENS, refine=refine)) for refine in (top_k, 0))
    assert refined < rough / 7


@pytest.fixture(scope="module")
def libggml():
    """A build keeps its libraries beside its programs, and an installation in `lib`."""
    programs = Path(shutil.which("llama-quantize")).resolve().parent
    candidates = [folder / "libggml-base.so" for folder in (programs, programs.parent / "lib")]
    return ctypes.CDLL(next(path for path in candidates if path.exists()))


def decoded_by_ggml(libggml, blocks, kind):
    floats = {Kind.F16: "ggml_fp16_to_fp32_row", Kind.BF16: "ggml_bf16_to_fp32_row"}
    decode = libggml[floats.get(kind, f"dequantize_row_{kind.name.lower().replace('_k', '_K')}")]
    weights = np.empty(len(blocks) * block_size(kind).weights, np.float32)
    decode(ctypes.c_void_p(blocks.ctypes.data), ctypes.c_void_p(weights.ctypes.data), ctypes.c_int64(weights.size))
    return weights


def assert_same_bits(found, expected):
    """A NaN must be one on both sides, but may have any payload."""
    found, expected = (np.where(np.isnan(weights), np.nan, weights).view(np.uint32) for weights in (found, expected))
    np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize("kind", [kind for kind in WEIGHT_KINDS if kind != Kind.F32], ids=lambda kind: kind.name)
def test_any_bytes_decode_to_the_same_bits_as_in_libggml(libggml, kind):
    """Random scales are also negative, subnormal or not finite."""
    blocks = np.random.default_rng(0).integers(0, 256, (4096, block_size(kind).size_bytes), np.uint8)
    with np.errstate(all="ignore"):
        assert_same_bits(dequantize(blocks, kind), decoded_by_ggml(libggml, blocks, kind))


def test_the_decoding_of_q2_0_that_the_kernels_are_tested_against_is_libggmls(libggml):
    blocks = np.random.default_rng(0).integers(0, 256, (4096, 18), np.uint8)
    with np.errstate(all="ignore"):
        found = ggufs.decoded(QuantMatrix(kind=Kind.Q2_0, data=blocks, columns=64))
    assert_same_bits(found.ravel(), decoded_by_ggml(libggml, blocks, Kind.Q2_0))


@pytest.fixture(scope="module")
def mixtral(tmp_path_factory):
    """Its rows are whole blocks of every type, so llama-quantize falls back on no other."""
    sizes = {"num_hidden_layers": 2, "intermediate_size": 256, "num_local_experts": 4}
    return tiny.write_checkpoint(tmp_path_factory.mktemp("llama") / "mixtral", model="mixtral", **sizes)


def write_for_llama_cpp(mixtral, path, edit=None):
    return ggufs.write_gguf(mixtral, path, keys={"llama.feed_forward_length": 256}, edit=edit)


@pytest.fixture(scope="module")
def unquantized(mixtral):
    return write_for_llama_cpp(mixtral, mixtral.parent / "f32.gguf")


@pytest.fixture(scope="module")
def importance_matrix(unquantized, calibration):
    path = unquantized.with_name("imatrix.gguf")
    tool("llama-imatrix", "-m", unquantized, "-f", calibration, "-c", 128, "-o", path)
    return path


def served_logits(path, tokens):
    model = open_store(path)
    return Stepper(cpu_device(model, len(tokens)), model, len(tokens)).logits(tokens, [len(tokens) - 4, 1, 1, 1, 1])


# This maps each of llama-quantize's mixes to a type that it must hold. Most have that type's name.
MIXES = {"Q3_K_M": "Q3_K", "Q4_K_M": "Q4_K", "Q5_K_M": "Q5_K", "IQ2_M": "IQ2_S", "MXFP4_MOE": "MXFP4"}
MIXES |= {kind.name: kind.name for kind in WEIGHT_KINDS if kind.name not in (*MIXES.values(), "NVFP4")}


@pytest.mark.parametrize("mix", MIXES)
def test_a_mix_by_llama_quantize_is_served_with_the_logits_of_its_own_weights(
    unquantized, importance_matrix, tmp_path, mix
):
    tool("llama-quantize", "--imatrix", importance_matrix, unquantized, path := tmp_path / "model.gguf", mix)
    assert MIXES[mix] in {tensor.kind for tensor in GgufModel(path).tensors.values()}
    assert typical_kl(source_logits(path, TOKENS), served_logits(path, TOKENS)) < 0.004


def test_nvfp4_with_scale_tensors_has_the_perplexity_that_llama_cpp_gives_it(mixtral, calibration, tmp_path):
    """llama-quantize cannot make NVFP4, so the weights are random. Each matrix and each expert has its own scale."""
    roles = ["attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate_exps", "ffn_up_exps", "ffn_down_exps"]
    stems = ["output", *(f"blk.{layer}.{role}" for layer in range(2) for role in roles)]
    path = write_for_llama_cpp(mixtral, tmp_path / "model.gguf", ggufs.with_kinds(dict.fromkeys(stems, Kind.NVFP4)))
    theirs = llama_perplexity("llama-perplexity", path, calibration, window_count=4, window_tokens=128)

    def logprobs(window):
        log_softmax = torch.as_tensor(served_logits(path, window)).log_softmax(-1)
        return log_softmax[range(len(window) - 1), window[1:]].numpy()

    assert theirs.of(map(logprobs, theirs.windows)) == pytest.approx(theirs.value, rel=0.02)


@pytest.mark.parametrize("name", ["qwen3_5", "qwen3_next"])
def test_a_recurrent_models_gguf_matches_transformers_in_chunks_on_both_devices(peer, tmp_path, name):
    smaller = {"num_hidden_layers": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "num_attention_heads": 4}
    smaller |= {"linear_num_key_heads": 2, "linear_num_value_heads": 6, "shared_expert_intermediate_size": 64}
    source = tiny.write_checkpoint(tmp_path / "source", model=name, **smaller)
    model, tokens = open_store(converted(peer, source, tmp_path / "f32.gguf")), TOKENS[:50]
    chunks = [35, 1, 2, 4] + [1] * 8  # It has more decode rows than `typical_kl` leaves out.
    expected = transformers_logits(source, tokens)
    on_cpu = Stepper(cpu_device(model, 50), model, 50)
    assert typical_kl(expected, on_cpu.logits(tokens, chunks)) < 0.004
    assert (on_cpu.logits(tokens, chunks) == on_cpu.logits(tokens, [50])).all()
    with simulated_gpu(), refined_by_a_thread(Gpu("cuda:0"), model.config.mailbox_shape(35), []) as device:
        device.graph_rows = (1,)
        assert typical_kl(expected, Stepper(device, model, 50, 35).logits(tokens, chunks)) < 0.004


def test_so_do_fp8_and_what_transformers_saves(peer, models, tmp_path):
    v3 = tiny.write_checkpoint(tmp_path / "fp8", model="deepseek_v3", quantization_config=published.FP8)
    found = source_logits(converted(peer, v3, tmp_path / "fp8.gguf"), TOKENS)
    torch.testing.assert_close(found, source_logits(v3, TOKENS), atol=3e-4, rtol=0)

    transformers_model(models["deepseek_v2"]).save_pretrained(saved := tmp_path / "saved")
    PreTrainedTokenizerFast.from_pretrained(models["deepseek_v2"]).save_pretrained(saved)
    found = source_logits(converted(peer, saved, tmp_path / "saved.gguf"), TOKENS)
    torch.testing.assert_close(found, source_logits(models["deepseek_v2"], TOKENS), atol=3e-4, rtol=0)


@pytest.mark.parametrize("name", ["deepseek-llm", "qwen2", "qwen35", "llama-spm"])
def test_token_ids_are_those_that_llama_cpp_expects(peer, name):
    path = peer / "models" / f"ggml-vocab-{name}.gguf"
    # Some of qwen35's cases are not in NFC. llama.cpp leaves those as they are, where the publisher normalizes them.
    overrides = {"tokenizer.ggml.normalizer.nfc": False} if name == "qwen35" else {}
    tokenizer = build_tokenizer(GgufModel(path).settings | overrides)
    texts = Path(f"{path}.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")[:-1]
    lines, opening = Path(f"{path}.out").read_text().splitlines(), tokenizer.encode("")
    assert len(texts) > 40
    assert opening == {"deepseek-llm": [100000], "qwen2": [], "qwen35": [], "llama-spm": [1]}[name]
    for text, line in zip(texts, lines, strict=True):
        assert tokenizer.encode(text) == opening + [int(word) for word in line.split()], text
        assert tokenizer.decode(tokenizer.encode(text)) == text


@pytest.mark.parametrize("pre", ["deepseek-v3", "deepseek-llm", "qwen2", "qwen35"])
def test_text_is_cut_as_llama_cpp_cuts_it(peer, tmp_path, pre):
    """llama.cpp publishes no ids for V3, so both sides apply each pattern to a vocabulary that it does have."""
    settings = GgufModel(peer / "models/ggml-vocab-qwen2.gguf").settings | {"tokenizer.ggml.pre": pre}
    path, tokenizer = ggufs.write(tmp_path / "vocab.gguf", "", settings, {}), build_tokenizer(settings)
    samples = (peer / "models/ggml-vocab-qwen2.gguf.inp").read_text() + tiny.noise(3000) + tiny.words(500)
    text = unicodedata.normalize("NFC", samples + (Path(__file__).parents[1] / "convert/calibration.toml").read_text())
    text += " नमस्ते दुनिया สวัสดีครับ مَرْحَبًا ❤️"  # These have combining marks.
    text = text.replace("~", "")  # a symbol to Unicode, but not to llama.cpp's build 9222
    (tmp_path / "text").write_text(text)
    command = [
        "llama-tokenize",
        "-m",
        path,
        "-f",
        tmp_path / "text",
        "--ids",
        "--no-escape",
        "--no-bos",
        "--log-disable",
    ]
    assert tokenizer.encode(text) == json.loads(subprocess.run(command, capture_output=True, check=True).stdout)


TEMPLATES = [
    "Qwen-Qwen2.5-7B-Instruct",
    "Qwen-Qwen3-0.6B",
    "Qwen-QwQ-32B",
    "Qwen3-Coder",
    "Qwen3.5-4B",
    "deepseek-ai-DeepSeek-R1-Distill-Llama-8B",
    "deepseek-ai-DeepSeek-R1-Distill-Qwen-32B",
    "deepseek-ai-DeepSeek-V3.1",
    "ibm-granite-granite-3.3-2B-Instruct",
    "ibm-granite-granite-4.0",
    "ibm-granite-granite-4.1",
    "mistralai-Mistral-Nemo-Instruct-2407",
]
WEATHER = {
    "type": "function",
    "function": {"name": "weather", "description": "Of a city.", "parameters": parrot.WEATHER},
}
SYSTEM = {"role": "system", "content": "Be brief."}
QUESTION = {"role": "user", "content": "Warm in Zürich?"}


def tool_round(number):
    arguments = {"city": f"Zürich {number}", "days": [1, 2], "hot": True}
    function = {"name": "weather", "arguments": arguments}
    calls = [{"id": f"abcdefg{number}{each}", "type": "function", "function": function} for each in range(number)]
    results = [{"role": "tool", "content": "Sunny", "tool_call_id": call["id"]} for call in calls]
    return [{"role": "assistant", "content": "", "reasoning_content": "I should ask.", "tool_calls": calls}, *results]


CONVERSATIONS = {
    "plain": ([SYSTEM, QUESTION, {"role": "assistant", "content": "Yes."}, QUESTION], None),
    "reasoning": ([QUESTION, {"role": "assistant", "content": "Yes.", "reasoning_content": "Hm."}, QUESTION], None),
    "inline": ([QUESTION, {"role": "assistant", "content": "<think>\nHm.\n</think>\n\nYes."}, QUESTION], None),
    "tools": ([SYSTEM, QUESTION], [WEATHER]),
    "rounds": ([QUESTION, *tool_round(1), *tool_round(2), *tool_round(3)], [WEATHER]),
}


def as_documented(name, turns, tools):
    """Returns the turns as docs/chat.md says that they reach a template that has no place for tools or calls."""
    format = FORMATS["granite" if "granite" in name else "deepseek-v3.1" if "V3.1" in name else "deepseek-v3"]
    if "Distill" in name or "granite-3" in name:
        turns = [
            {"role": "assistant", "content": format.write([tuple(c["function"].values()) for c in turn["tool_calls"]])}
            if "tool_calls" in turn
            else turn
            for turn in turns
        ]
    if tools and name.startswith("deepseek-ai"):
        example = format.write([("TOOL_NAME", {"PARAMETER": "VALUE"})])
        about = _TOOL_INSTRUCTIONS.format(tools=json.dumps(WEATHER["function"]), example=example)
        system = "\n\n".join([*(turn["content"] for turn in turns if turn is SYSTEM), about])
        turns = [SYSTEM | {"content": system}, *(turn for turn in turns if turn is not SYSTEM)]
    return turns


@pytest.mark.parametrize("conversation", CONVERSATIONS)
@pytest.mark.parametrize("name", TEMPLATES)
def test_published_templates_give_the_ids_that_transformers_gives(peer, name, conversation):
    template = (peer / "models/templates" / f"{name}.jinja").read_text()
    native = tiny.make_tokenizer()
    native.add_tokens(sorted({"<think>", "</think>", *re.findall(r"<[|｜][^<> ]+[|｜]>|</?tool_\w+>", template)}))
    named = {"bos_token": "<|role|>", "eos_token": "<|end|>"}
    ours = Tokenizer(native.to_str(), TokenizerConfig(template, named, [0]))
    theirs = PreTrainedTokenizerFast(tokenizer_object=native, chat_template=template, **named)
    turns, tools = CONVERSATIONS[conversation]
    sent = json.loads(json.dumps(turns))
    for call in (call for turn in sent for call in turn.get("tool_calls", ())):
        call["function"]["arguments"] = json.dumps(call["function"]["arguments"])
    request = ChatCompletions(RequestFields({"messages": sent, "tools": tools}), "any").request
    expected = theirs.apply_chat_template(as_documented(name, turns, tools), tools, add_generation_prompt=True)
    tokens = PromptBuilder(ours, 8192).build(request).tokens
    assert ours.backend.decode(tokens, False) == ours.backend.decode(expected["input_ids"], False)
    assert tokens == expected["input_ids"]
    assert calibration_sequences(ours, None, 512)


@pytest.mark.parametrize(
    ("name", "format"),
    [
        ("Qwen-Qwen3-0.6B", "hermes"),
        ("Qwen-Qwen2.5-7B-Instruct", "hermes"),
        ("Qwen3-Coder", "qwen3-coder"),
        ("deepseek-ai-DeepSeek-R1-Distill-Qwen-32B", "deepseek-v3"),
        ("deepseek-ai-DeepSeek-V3.1", "deepseek-v3.1"),
        ("ibm-granite-granite-3.3-2B-Instruct", "granite"),
        ("mistralai-Mistral-Nemo-Instruct-2407", "mistral"),
    ],
)
def test_the_calls_that_real_templates_write_are_read_back(peer, name, format):
    template, named = (peer / "models/templates" / f"{name}.jinja").read_text(), {"bos_token": "^", "eos_token": "$"}
    tokenizer = Tokenizer(tiny.make_tokenizer().to_str(), TokenizerConfig(template, named, [0]))
    tool = Tool("weather", "In a city.", parrot.WEATHER)
    call = ToolCall("weather", {"city": "Zürich", "days": [1, 2]}, "call_from_elsewhere")
    result = Message("tool", "Sunny", tool_call_id=call.id)
    turns = [Message("user", "Warm?"), Message("assistant", tool_calls=[call, call]), result, result]
    prompt = PromptBuilder(tokenizer, 4096).build(Generate(messages=turns, tools=[tool]))
    text = tokenizer.decode(prompt.tokens)
    assert prompt.tool_format is FORMATS[format]
    assert (text.count("In a city."), text.count("Sunny")) == (1, 2)
    calls, _ = read_calls(prompt.tool_format, text.partition("Warm?")[2], [tool])
    assert [(each.name, each.arguments) for each in calls] == [(call.name, call.arguments)] * 2
    if format.startswith("deepseek"):  # we write these ourselves, and must do so as the template would
        calls = [{"type": "function", "function": {"name": call.name, "arguments": call.arguments}}] * 2
        theirs = tokenizer.chat_template.render([{"role": "assistant", "content": "", "tool_calls": calls}])
        assert prompt.tool_format.write([(call.name, call.arguments)] * 2) in theirs


class TestPublishedQwen35(qwen35_chat.Checks):
    """Both sides get the published template and one vocabulary, to which transformers applies its own pattern."""

    @pytest.fixture(scope="class")
    @staticmethod
    def header(peer):
        """llama.cpp's test vocabulary is an older Qwen's, so Qwen3.5's tags take the place of its last padding."""
        header = GgufModel(peer / "models/ggml-vocab-qwen35.gguf").settings
        tags = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"]
        tags.append("<|image_pad|>")
        return header | {
            "tokenizer.ggml.tokens": header["tokenizer.ggml.tokens"][: -len(tags)] + tags,
            "tokenizer.chat_template": (peer / "models/templates/Qwen3.5-4B.jinja").read_text(),
        }

    @pytest.fixture(scope="class")
    @staticmethod
    def vocabulary(header):
        return Vocabulary(build_tokenizer(header), len(header["tokenizer.ggml.tokens"]))

    @pytest.fixture(scope="class")
    @staticmethod
    def reference(header):
        tokens = header["tokenizer.ggml.tokens"]
        added_types = (gguf.TokenType.CONTROL, gguf.TokenType.USER_DEFINED)
        reference = Qwen3_5Tokenizer(
            vocab={token: index for index, token in enumerate(tokens)},
            merges=[tuple(merge.split(" ")) for merge in header["tokenizer.ggml.merges"]],
            chat_template=header["tokenizer.chat_template"],
        )
        types = header["tokenizer.ggml.token_type"]
        reference.add_tokens([token for token, kind in zip(tokens, types, strict=True) if kind in added_types])
        return reference
