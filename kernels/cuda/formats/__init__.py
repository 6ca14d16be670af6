"""Unpacks weights on the GPU. A format is one function, which every product kernel calls.

Such a function unpacks "groups" of 32 weights. It takes one matrix's `words`, `block_scales` and `table` (packing.py),
some row and group numbers, and the number of groups in a row. For each group it returns:

- eight quads (ptx.py) of levels;
- the scales of the first four quads and of the last four and then, if the format has them, their two minimums.

A weight is (its level - the format's offset) x its scale - its minimum. Floats have no levels. Their groups are eight
weights, which their functions return as they are.

The row and group numbers come as flat tensors. With two axes, Triton may lay a warp along the rows, and then no load is
coalesced. A function loads four words at once only if every block starts at a multiple of 16 bytes, and two only if at
a multiple of 8.

The layouts are those of weights/planes.py, and the fields are those of ggml's `block_*` structs.
"""
