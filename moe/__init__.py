"""Holds the routed experts of an MoE layer: the recipes, each one's forward pass, and the thresholds that refine.

Nothing here imports torch, because the planner and the CPU worker use the recipes too.
"""
