"""Serves the HTTP APIs of OpenAI and Anthropic (docs/http.md)."""
