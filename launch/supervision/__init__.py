"""Opens the endpoints, and starts, watches and stops the server's processes."""
