"""Encodes matrices in the formats in which checkpoints are published, with torch's own 8-bit floats.

Each encoder takes a tensor's name and values. It returns the tensors to store, and the values that they stand for.
"""

import torch
from safetensors.torch import load_file, save_file

FP4_VALUES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def _nibbles(codes):
    return (codes[..., 0::2] | codes[..., 1::2] << 4).to(torch.uint8)


def _fp4(tensor, scales):
    """Returns the bytes and the values, given a scale for each group of columns."""
    by_weight = scales.repeat_interleave(tensor.shape[-1] // scales.shape[-1], -1)
    ratios = tensor / by_weight
    codes = torch.bucketize(ratios.abs(), (FP4_VALUES[:7] + FP4_VALUES[1:8]) / 2) + 8 * (ratios < 0)
    return _nibbles(codes), FP4_VALUES[codes] * by_weight


def _largest(tensor, group):
    return tensor.unflatten(-1, (-1, group)).abs().amax(-1)


def _sibling(name, last_part):
    return f"{name.removesuffix('.weight')}.{last_part}"


def fp8_e8m0(name, tensor):
    """Encodes as DeepSeek-V4 does outside its experts."""
    rows, columns = tensor.shape
    padded = torch.nn.functional.pad(tensor, (0, -columns % 128, 0, -rows % 128))
    largest = _largest(_largest(padded, 128).T, 128).T
    # The exponents vary, so that no block can pass for its neighbour.
    scales = torch.exp2(torch.log2(largest / 448).ceil() + torch.arange(largest.numel()).view(largest.shape) % 3)
    by_weight = torch.kron(scales.contiguous(), torch.ones(128, 128))[:rows, :columns]
    eights = (tensor / by_weight).to(torch.float8_e4m3fn)
    stored = {name: eights, _sibling(name, "scale"): scales.contiguous().to(torch.float8_e8m0fnu)}
    return stored, eights.float() * by_weight


def fp8_by_row(name, tensor):
    scales = tensor.abs().amax(-1, keepdim=True) / 448
    eights = (tensor / scales).to(torch.float8_e4m3fn)
    return {name: eights, f"{name}_scale": scales}, eights.float() * scales


def fp8_by_matrix(name, tensor):
    scale = tensor.abs().max() / 448
    eights = (tensor / scale).to(torch.float8_e4m3fn)
    return {name: eights, f"{name}_scale": scale, _sibling(name, "input_scale"): torch.ones(())}, eights.float() * scale


def fp8_by_row_modelopt(name, tensor):
    stored, values = fp8_by_row(name, tensor)
    return stored | {f"{name}_scale": stored[f"{name}_scale"].flatten()}, values


def fp8_by_block_modelopt(name, tensor):
    stored, values = fp8_e8m0(name, tensor)
    return {name: stored[name], f"{name}_scale": stored[_sibling(name, "scale")].float()[:, None, :, None]}, values


def mxfp8(name, tensor):
    scales = torch.exp2(torch.log2(_largest(tensor, 32) / 448).ceil())
    by_weight = scales.repeat_interleave(32, -1)
    eights = (tensor / by_weight).to(torch.float8_e4m3fn)
    exponents = scales.to(torch.float8_e8m0fnu).view(torch.uint8)
    return {name: eights, f"{name}_scale": exponents}, eights.float() * by_weight


def mxfp4(name, tensor):
    """Encodes as DeepSeek-V4 does its experts."""
    scales = torch.exp2(torch.log2(_largest(tensor, 32) / 6).ceil())
    data, values = _fp4(tensor, scales)
    return {name: data.view(torch.int8), _sibling(name, "scale"): scales.to(torch.float8_e8m0fnu)}, values


def mxfp4_blocks(name, tensor):
    """Encodes a stack [experts, outputs, inputs] as gpt-oss does."""
    stored, values = mxfp4(name, tensor)
    data, scales = (each.view(torch.uint8) for each in stored.values())
    return {f"{name}_blocks": data.unflatten(-1, (-1, 16)), f"{name}_scales": scales}, values


def nvfp4_modelopt(name, tensor):
    whole = tensor.abs().max() / (6 * 448)
    scales = (_largest(tensor, 16) / 6 / whole).to(torch.float8_e4m3fn)
    data, values = _fp4(tensor, scales.float() * whole)
    stored = {name: data, f"{name}_scale": scales, f"{name}_scale_2": whole}
    return stored | {_sibling(name, "input_scale"): torch.ones(())}, values


def nvfp4_compressed(name, tensor):
    stored, values = nvfp4_modelopt(name, tensor)
    return {
        f"{name}_packed": stored[name],
        f"{name}_scale": stored[f"{name}_scale"],
        f"{name}_global_scale": 1 / stored[f"{name}_scale_2"].view(1),
        _sibling(name, "input_global_scale"): torch.ones(1),
    }, values


def int4(name, tensor):
    """Encodes as Kimi does its experts."""
    scales = (_largest(tensor, 32) / 7.5).bfloat16()
    by_weight = scales.float().repeat_interleave(32, -1)
    levels = (tensor / by_weight).round().clamp(-8, 7).long()
    words = ((levels + 8).unflatten(-1, (-1, 8)) << torch.arange(0, 32, 4)).sum(-1).to(torch.int32)
    stored = {f"{name}_packed": words, f"{name}_scale": scales, f"{name}_shape": torch.tensor(tensor.shape).int()}
    return stored, levels * by_weight


def quantize_folder(folder, plain_folder, encoder_for):
    """Encodes a checkpoint's single shard in place, and writes what it then stands for to `plain_folder`'s.

    `encoder_for` takes a tensor's name, and returns an encoder or None.
    """
    stored = {}
    plain = load_file(folder / "model.safetensors")
    for name, tensor in plain.items():
        if encode := encoder_for(name):
            parts, plain[name] = encode(name, tensor.float())
            stored |= parts
        else:
            stored[name] = tensor.clone()
    save_file(
        {name: tensor.contiguous() for name, tensor in plain.items()},
        plain_folder / "model.safetensors",
        {"format": "pt"},
    )
    save_file(
        {name: tensor.contiguous() for name, tensor in stored.items()}, folder / "model.safetensors", {"format": "pt"}
    )
