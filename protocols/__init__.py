"""Holds the messages that cross a process boundary, and the small helpers that every other package may use.

The messages are frozen records:

    api         what clients send and receive; `codec` turns those records into frames and back
    control     what the launcher and its children send each other
    steps       what the coordinator and the GPU workers send each other for each step
    plan        where the model's parts go, which every process is told at its start
    topology    the hardware that a plan is made for
    checkup     what a GPU's self-test found

`intermediates` defines what one layer passes to the next.

The helpers are `errors`, `endpoint` (the default address and the API key), `text` (decoding users' files), `keys`
(checking the keys of a model's files) and `printing` (paths and tables).

This is the lowest package. It imports no other package of RapidMoE, and it never imports torch.
"""
