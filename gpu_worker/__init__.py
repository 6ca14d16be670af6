"""Implements the process that runs consecutive layers on one device."""
