"""Lists what most checkpoints call the tensor of each role."""

from rapidmoe.models.common.family import TensorNames


def mlp_names(role: str, module: str) -> TensorNames:
    """Returns the names of an MLP's three matrices. The `*` in `role` stands for gate, up or down."""
    return {role.replace("*", part): [f"{module}.{part}_proj"] for part in ("gate", "up", "down")}


# A multimodal checkpoint has the text model's tensors under the second of these.
_MODEL_PREFIXES = ("model", "model.language_model")

USUAL_NAMES: TensorNames = {
    "token_embd": [f"{prefix}.embed_tokens" for prefix in _MODEL_PREFIXES],
    "output_norm": [f"{prefix}.norm" for prefix in _MODEL_PREFIXES],
    "output": ["lm_head"],
    "attn_norm": ["input_layernorm"],
    "ffn_norm": ["post_attention_layernorm"],
    "attn_q": ["self_attn.q_proj"],
    "attn_k": ["self_attn.k_proj"],
    "attn_v": ["self_attn.v_proj"],
    "attn_q.bias": ["self_attn.q_proj.bias"],
    "attn_k.bias": ["self_attn.k_proj.bias"],
    "attn_v.bias": ["self_attn.v_proj.bias"],
    "attn_q_norm": ["self_attn.q_norm"],
    "attn_k_norm": ["self_attn.k_norm"],
    "attn_output": ["self_attn.o_proj"],
    **mlp_names("ffn_*", "mlp"),
    "ffn_gate_inp": ["mlp.gate"],
    **mlp_names("ffn_*.{expert}", "mlp.experts.{expert}"),
    # transformers 5 holds a layer's experts stacked, and may save them so.
    "ffn_gate_up_exps": ["mlp.experts.gate_up_proj"],
    "ffn_down_exps": ["mlp.experts.down_proj"],
}
