"""Serves the web page, with which users chat and watch the runtime. Its own files are in `static`."""
