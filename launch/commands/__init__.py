"""Defines the commands and their flags."""
