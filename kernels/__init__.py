"""The `Device` interface, its implementations and their torch twins."""
