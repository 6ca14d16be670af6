"""Makes GGUFs with the headers that llama.cpp's converter gave the small models, so that tests can do without it.

A record has the header's keys, and each tensor's shape and statistics. `make test-llama-cpp` fails if one is out of
date, and rewrites it if RECORD_HEADERS is set.
"""

import json
from pathlib import Path

import gguf
import numpy as np

from support import ggufs, tiny

NAMES = [name for name in tiny.MODELS if name not in tiny.WRITTEN_AS_GGUF]


def record_path(name):
    return Path(__file__).with_name("families") / "headers" / f"{name}.json"


def describe(path):
    """Returns the text of a GGUF's record, with one key or tensor on each line."""
    reader = gguf.GGUFReader(path)
    architecture = reader.fields["general.architecture"].contents()
    keys = {key: field.contents() for key, field in reader.fields.items() if key.startswith(f"{architecture}.")}
    record = {"general.architecture": architecture} | keys
    for tensor in reader.tensors:
        values = tensor.data if tensor.data.dtype.kind == "i" else gguf.dequantize(tensor.data, tensor.tensor_type)
        statistics = [float(f"{measure(values):.2g}") for measure in (np.mean, np.std)]
        record[tensor.name] = {
            "type": values.dtype.name,
            "shape": values.shape,
            "normal": statistics,
            "range": [
                each.item() if values.dtype.kind == "i" else float(f"{each:.2g}")
                for each in (values.min(), values.max())
            ],
        }
    return "{\n" + ",\n".join(f"{json.dumps(key)}: {json.dumps(value)}" for key, value in record.items()) + "\n}\n"


def write_gguf(name, checkpoint, path, keys=None, edit=None):
    """Its weights are random, and its vocabulary is the `checkpoint`'s. `keys` changes the header; None removes one."""
    record = json.loads(record_path(name).read_text())
    random = np.random.default_rng(0)
    values = {key: value for key, value in record.items() if not isinstance(value, dict)}
    tensors = {
        key: random.normal(*value["normal"], value["shape"]).clip(*value["range"]).astype(value["type"])
        for key, value in record.items()
        if isinstance(value, dict)
    }
    if edit:
        edit(tensors)
    return ggufs.write(path, "", values | ggufs.vocabulary(checkpoint) | (keys or {}), tensors)
