"""One file per architecture, which fulfils `Architecture`, and the decoder that runs them all (docs/models.md)."""
