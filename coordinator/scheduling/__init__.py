"""Decides what each step holds, and keeps account of the KV pages, the state slots and the prefix cache."""
