"""What checkpoints call each tensor. A role is the tensor's name in GGUF, which is the same for every architecture.

Both leave out `.weight` and the layer's prefix.
"""

Names = dict[str, list[str]]


def mlp_names(role: str, module: str) -> Names:
    return {role.format(part): [f"{module}.{part}_proj"] for part in ("gate", "up", "down")}


USUAL_NAMES: Names = {
    "token_embd": ["model.embed_tokens"],
    "output_norm": ["model.norm"],
    "output": ["lm_head"],
    "attn_norm": ["input_layernorm"],
    "ffn_norm": ["post_attention_layernorm"],
    **{f"attn_{part}": [f"self_attn.{part}_proj"] for part in "qkv"},
    "attn_output": ["self_attn.o_proj"],
    "ffn_gate_inp": ["mlp.gate"],
    **mlp_names("ffn_{}.{{expert}}", "mlp.experts.{expert}"),
    # As transformers 5 holds them, and may save them.
    "ffn_gate_up_exps": ["mlp.experts.gate_up_proj"],
    "ffn_down_exps": ["mlp.experts.down_proj"],
}
