"""Hashes all that decides the bits of a server's KV pages and recurrent state, apart from the requests themselves."""

from importlib.metadata import version

from rapidmoe.models.common.yarn import with_yarn
from rapidmoe.protocols.plan import PAGE_TOKENS, Plan
from rapidmoe.store.manifest import json_digest
from rapidmoe.store.model_store import ModelStore

# This must be raised whenever a device lays its state out differently, or a layer computes different state.
STATE_LAYOUT_VERSION = 3


def state_identity(model: ModelStore, plan: Plan, instruction_set: str) -> bytes:
    """Returns the digest from which the name of every stored entry derives. `model` does not have `--yarn` applied.

    It leaves out what changes no bit, so that entries survive a change of the model's name, the context, the pools'
    sizes, the threads, or the number of workers.
    """
    identity = {
        "release": version("rapidmoe"),
        "layout": STATE_LAYOUT_VERSION,
        "page_tokens": PAGE_TOKENS,
        "weights": model.weights_digest(),
        "config": with_yarn(model.config, plan.yarn),
        "recipe": model.spec.recipe_name,
        "second_stage_layers": plan.second_stage_layers,
        "has_mtp": plan.drafts_by_mtp,
        "profile": model.profile(),
        "kv_bits": plan.kv_bits,
        "layer_devices": [worker.device.partition(":")[0] for worker in plan.gpu_workers for _ in worker.layers],
        "has_misses": any(worker.partial_layers for worker in plan.gpu_workers),
        "instruction_set": instruction_set,
    }
    return bytes.fromhex(json_digest(identity))
