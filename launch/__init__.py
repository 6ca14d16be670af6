"""Starts and watches a server's processes: from Python with `Server`, and from a shell with the commands."""

from rapidmoe.launch.server import Server

__all__ = ["Server"]
