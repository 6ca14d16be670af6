"""The split MoE layer: bases, the arbiter and residuals."""
