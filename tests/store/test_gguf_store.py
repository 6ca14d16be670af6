"""A GGUF served as it is. The `gguf` package says what its weights are."""

import gguf
import numpy as np
import pytest

from rapidmoe.coordinator.planner.footprint import Footprint
from rapidmoe.launch.planning import Hardware
from rapidmoe.launch.reports.plan_report import make_report
from rapidmoe.models.common.source import SourceModel
from rapidmoe.protocols.errors import RapidMoEError
from rapidmoe.store.gguf_store import GgufStore, open_store
from rapidmoe.store.layout import HEAD, layer_file
from rapidmoe.weights.kinds import Kind
from rapidmoe.weights.quant_types import QUANT_TYPES
from rapidmoe.weights.source import open_source

from support import ggufs, tiny
from support.floats import kl, source_logits, transformers_logits
from support.stepping import Stepper, cpu_device, typical_kl

LAYERS = tiny.MODELS["mixtral"]["num_hidden_layers"]
TOKENS = tiny.random_tokens(60)


def served_logits(path):
    model = open_store(path)
    return Stepper(cpu_device(model, len(TOKENS)), model, len(TOKENS)).logits(TOKENS, [len(TOKENS)])


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        ("deepseek_v3", "stacked"),
        ("deepseek_v2", "fused"),
        ("qwen3", "fused"),
        ("qwen2", "stacked"),
        ("mixtral", "single"),
        ("granite", "stacked"),
    ],
)
def test_every_architecture_and_layout_gives_the_logits_of_transformers(models, tmp_path, name, layout):
    path = ggufs.write_gguf(models[name], tmp_path / "model.gguf", experts=layout, split_max_tensors=20)
    assert typical_kl(transformers_logits(models[name], TOKENS), served_logits(path)) < 0.004


def assert_serves_its_own_weights(path):
    """The worst tenth of the tokens is left out, since a near tie in a router can fall either way."""
    assert np.mean(sorted(map(kl, source_logits(path, TOKENS), served_logits(path)))[:-6]) < 0.004


def stored_weights(path, name):
    (tensor,) = (each for each in gguf.GGUFReader(path).tensors if each.name == f"{name}.weight")
    return gguf.dequantize(tensor.data, tensor.tensor_type)


def held_weights(matrix):
    return np.concatenate([part.dequantize() for part in matrix.parts])


def held_experts(reference, model, layer):
    """Returns gate, up and down, each with the shape of its stack in a GGUF."""
    gate, up, down = reference.experts.load_base(model.bases(layer).experts["base"]).vectors.unbind(2)
    return {"gate": gate.numpy(), "up": up.numpy(), "down": down.mT.numpy()}


@pytest.fixture(scope="module")
def mixtral(tmp_path_factory):
    return tiny.write_checkpoint(tmp_path_factory.mktemp("mixtral") / "source", model="mixtral", intermediate_size=256)


@pytest.fixture(scope="module")
def mixed(mixtral):
    """Every matrix has another type. The `gguf` package cannot read Q2_0, and NVFP4 has a test of its own."""
    roles = ["attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate_exps", "ffn_up_exps", "ffn_down_exps"]
    stems = ["token_embd", "output", *(f"blk.{layer}.{role}" for layer in range(LAYERS) for role in roles)]
    kinds = [kind for kind in QUANT_TYPES if kind not in (Kind.Q2_0, Kind.NVFP4)]
    edit = ggufs.with_kinds(dict(zip(stems, reversed(kinds), strict=True)))
    return ggufs.write_gguf(mixtral, mixtral.parent / "mixed.gguf", edit=edit)


def test_no_weight_of_a_mixed_file_is_rounded(mixed, reference):
    model = open_store(mixed)
    np.testing.assert_array_equal(held_weights(model.part(HEAD).matrices["output"]), stored_weights(mixed, "output"))
    for layer in range(LAYERS):
        for part, held in held_experts(reference, model, layer).items():
            np.testing.assert_array_equal(held, stored_weights(mixed, f"blk.{layer}.ffn_{part}_exps"))
        # Rows of queries and keys are reordered for RoPE, so each row is looked for anywhere in its own part.
        parts = model.part(layer_file(layer)).matrices["qkv"].parts
        for name, part in zip("qkv", parts, strict=True):
            stored = stored_weights(mixed, f"blk.{layer}.attn_{name}")
            np.testing.assert_array_equal(np.unique(part.dequantize(), axis=0), np.unique(stored, axis=0))


def test_the_kernels_give_the_logits_of_a_mixed_files_weights(mixed):
    assert_serves_its_own_weights(mixed)


def test_the_plan_counts_a_mixed_file_at_its_own_size(mixed):
    footprint = Footprint.of(open_store(mixed).spec)
    router_bias_bytes = 4 * LAYERS * footprint.experts  # Mixtral has none, and gets zeros.
    tensor_bytes = sum(tensor.n_bytes for tensor in gguf.GGUFReader(mixed).tensors)
    assert footprint.file_bytes + footprint.embedding_bytes == tensor_bytes + router_bias_bytes


@pytest.mark.parametrize("kind", [Kind.TQ1_0, Kind.TQ2_0], ids=lambda kind: kind.name)
def test_ternary_types_are_held_as_q2_k_with_the_same_weights(mixtral, tmp_path, reference, kind):
    edit = ggufs.with_kinds({"blk.0.ffn_up_exps": kind, "blk.0.attn_output": kind})
    path = ggufs.write_gguf(mixtral, tmp_path / "model.gguf", edit=edit)
    model = open_store(path)
    matrix = model.part(layer_file(0)).matrices["attention_output"]
    assert matrix.kind == model.spec.kinds[0][1] == Kind.Q2_K
    np.testing.assert_array_equal(matrix.dequantize(), stored_weights(path, "blk.0.attn_output"))
    np.testing.assert_array_equal(held_experts(reference, model, 0)["up"], stored_weights(path, "blk.0.ffn_up_exps"))


def test_nvfp4_is_multiplied_by_the_scale_of_its_tensor_or_its_expert(mixtral, tmp_path, reference):
    stems = ["blk.0.attn_q", "blk.0.attn_k", "blk.0.attn_v", "blk.0.ffn_gate_exps", "blk.0.ffn_down_exps", "output"]
    path = ggufs.write_gguf(mixtral, tmp_path / "model.gguf", edit=ggufs.with_kinds(dict.fromkeys(stems, Kind.NVFP4)))
    scales = {tensor.name: tensor.data for tensor in gguf.GGUFReader(path).tensors}
    model = open_store(path)

    expected = stored_weights(path, "blk.0.ffn_down_exps") * scales["blk.0.ffn_down_exps.scale"][:, None, None]
    np.testing.assert_array_equal(held_experts(reference, model, 0)["down"], expected)
    expected = stored_weights(path, "blk.0.attn_v") * scales["blk.0.attn_v.scale"]
    np.testing.assert_array_equal(held_weights(model.part(layer_file(0)).matrices["qkv"])[-len(expected) :], expected)
    assert_serves_its_own_weights(path)


@pytest.mark.parametrize(
    ("kind", "scales", "complaint"),
    [
        (Kind.NVFP4, 2, r"ffn_up_exps\.scale .* has shape \[2\], but should hold one number for each matrix"),
        (Kind.Q4_0, 5, r"is Q4_0 and comes with blk\.0\.ffn_up_exps\.scale\. Only NVFP4 can be served"),
    ],
)
def test_scales_that_would_not_be_applied_are_refused(mixtral, tmp_path, kind, scales, complaint):
    def edit(tensors):
        ggufs.with_kinds({"blk.0.ffn_up_exps": kind})(tensors)
        tensors["blk.0.ffn_up_exps.scale"] = np.ones(scales, np.float32)

    with pytest.raises(RapidMoEError, match=complaint):
        open_store(ggufs.write_gguf(mixtral, tmp_path / "model.gguf", edit=edit))


def test_a_conversion_applies_the_scale_of_any_type(mixtral, tmp_path):
    def edit(tensors):
        ggufs.with_kinds({"blk.0.ffn_up_exps": Kind.Q4_0})(tensors)
        tensors["blk.0.ffn_up_exps.scale"] = np.arange(5, dtype=np.float32)

    path = ggufs.write_gguf(mixtral, tmp_path / "model.gguf", edit=edit)
    _, up, _ = SourceModel(open_source(path)).read_expert(layer=0, expert=3)
    np.testing.assert_array_equal(up, 3 * stored_weights(path, "blk.0.ffn_up_exps")[3])


@pytest.mark.parametrize("kind", [Kind.BF16, Kind.Q4_0, Kind.Q2_K, Kind.Q6_K, Kind.IQ1_M], ids=lambda kind: kind.name)
def test_a_dense_matrix_that_holds_nan_is_refused_by_name(mixtral, tmp_path, kind):
    def edit(tensors):
        ggufs.with_kinds({"blk.0.attn_v": kind})(tensors)
        data, _ = tensors["blk.0.attn_v.weight"]
        data[-1] = 0xFF

    model = open_store(ggufs.write_gguf(mixtral, tmp_path / "model.gguf", edit=edit))
    with pytest.raises(RapidMoEError, match=r"blk\.0\.attn_v\.weight .* holds NaN or infinity"):
        model.part(layer_file(0))


def test_the_keys_of_a_joined_attn_kv_b_are_transposed_in_floats_and_its_values_keep_their_type(models, tmp_path):
    edit = ggufs.with_kinds({"blk.0.attn_kv_b": Kind.Q5_0})
    path = ggufs.write_gguf(models["deepseek_v3"], tmp_path / "model.gguf", mla="joined", edit=edit)
    model = open_store(path)
    attention = model.config.decoder_layers[0].attention
    by_head = stored_weights(path, "blk.0.attn_kv_b").reshape(attention.heads, -1, attention.kv_rank)
    keys, values = np.split(by_head, [attention.nope_dim], axis=1)
    matrices = model.part(layer_file(0)).matrices
    assert (matrices["key_up"].kind, matrices["value_up"].kind) == (Kind.F32, Kind.Q5_0)
    np.testing.assert_array_equal(matrices["key_up"].dequantize(), keys.mT.reshape(-1, attention.nope_dim))
    np.testing.assert_array_equal(matrices["value_up"].dequantize(), values.reshape(-1, attention.kv_rank))
    assert_serves_its_own_weights(path)


def test_separate_experts_whose_types_differ_are_held_in_floats(mixtral, tmp_path, reference):
    edit = ggufs.with_kinds({"blk.0.ffn_down.0": Kind.Q4_0, "blk.0.ffn_down.1": Kind.Q6_K})
    path = ggufs.write_gguf(mixtral, tmp_path / "model.gguf", experts="single", edit=edit)
    expected = [stored_weights(path, f"blk.0.ffn_down.{expert}") for expert in range(5)]
    np.testing.assert_array_equal(held_experts(reference, open_store(path), 0)["down"], expected)


def test_the_projections_of_a_recurrent_layer_may_each_have_their_own_type(models, tmp_path):
    kinds = {"attn_qkv": Kind.IQ4_XS, "attn_gate": Kind.Q2_0, "ssm_beta": Kind.Q8_0, "ssm_alpha": Kind.BF16}
    edit = ggufs.with_kinds({f"blk.0.{role}": kind for role, kind in kinds.items()})
    path = ggufs.write_gguf(models["qwen3_5"], tmp_path / "model.gguf", edit=edit)
    parts = open_store(path).spec.dense_formats().layers[0]["delta_input"]
    assert [part.kind for part in parts] == list(kinds.values())
    assert_serves_its_own_weights(path)


@pytest.mark.parametrize(("width", "down"), [(96, Kind.IQ4_NL), (192, Kind.Q2_0), (50, Kind.F16)])
def test_rows_need_only_be_whole_blocks_of_their_type(tmp_path, width, down):
    source = tiny.write_checkpoint(
        tmp_path / "source", model="mixtral", hidden_size=288, head_dim=32, intermediate_size=width
    )
    edit = ggufs.with_expert_kinds([(Kind.Q5_1, Kind.MXFP4, down)] * LAYERS)
    path = ggufs.write_gguf(source, tmp_path / "model.gguf", edit=edit)
    assert_serves_its_own_weights(path)
    with pytest.raises(RapidMoEError, match="neuron recipe cannot convert this model: its hidden size, 288"):
        make_report(str(path), "neuron", None, Hardware(gpus=0))


def test_a_checkpoint_is_refused_with_the_remedy(checkpoint):
    with pytest.raises(RapidMoEError, match=r"is a checkpoint\. Name a GGUF of it"):
        GgufStore(open_source(checkpoint), "tiny")
