"""Builds what the commands print: plans, benchmarks, the doctor's findings and progress."""
