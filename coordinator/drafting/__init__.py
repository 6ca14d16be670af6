"""Proposes the draft tokens of speculative decoding, and decides how many are worth checking."""
