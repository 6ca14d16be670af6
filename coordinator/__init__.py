"""Implements the process that talks to clients and schedules steps."""
