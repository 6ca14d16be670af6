"""The process that runs a stretch of layers on one device."""
