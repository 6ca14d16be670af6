"""Holds one file for each kind of block. `common` holds what they share. Importing a block does not load torch."""
