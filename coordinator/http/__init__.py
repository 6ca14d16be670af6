"""The HTTP front end (docs/http.md)."""
