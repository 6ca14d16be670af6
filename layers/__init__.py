"""Holds one file for each kind of block or residual connection. `common` holds what they share.

Importing one of these files does not load torch.
"""
