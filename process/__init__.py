"""Provides what every child process needs: its connection to the launcher, and an error output that cannot fail."""
