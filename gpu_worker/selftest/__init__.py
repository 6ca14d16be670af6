"""Tests a GPU before it serves, by running every device operation on it and on the reference device."""
