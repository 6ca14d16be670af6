"""Holds the commands, and the launcher that starts and watches every other process."""
