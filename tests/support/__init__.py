"""Fixtures' machinery: generated models, and real launches."""
