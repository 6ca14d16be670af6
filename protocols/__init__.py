"""Every message that crosses a process border, and the codec that carries them."""
