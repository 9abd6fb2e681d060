"""Quantizes a safetensors checkpoint in place, with each format's own package where it can be installed.

Each writer returns every tensor of the original as the package dequantizes it, in the type that it rounds to.
"""

import re
from types import SimpleNamespace

import safetensors.torch
import torch
import transformers
from compressed_tensors.compressors import BaseCompressor, ModelCompressor
from compressed_tensors.compressors.format import infer_module_format
from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32
from compressed_tensors.entrypoints.convert.converters.autoawq import AutoAWQConverter
from compressed_tensors.quantization import QuantizationConfig, QuantizationScheme
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from compressed_tensors.utils.match import match_name
from tiny_models import edit_json
from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

# All but the embedding, the head and the routers.
PROJECTIONS = r".*(_proj|\.w\d|put_linear)(\.weight)?$"


def read_tensors(folder):
    """Copies, because the file is mapped and will be written again."""
    return {name: t.clone() for name, t in safetensors.torch.load_file(folder / "model.safetensors").items()}


def write_tensors(folder, tensors):
    tensors = {name: tensor.contiguous() for name, tensor in tensors.items()}
    safetensors.torch.save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def rewrite(folder, convert, pattern=PROJECTIONS):
    """`convert` takes a matching matrix's name and values, and returns its new tensors and their values."""
    stored, expected = {}, read_tensors(folder)
    for name, weight in expected.items():
        if weight.dim() > 1 and re.match(pattern, name):
            parts, expected[name] = convert(name, weight)
            stored |= parts
        else:
            stored[name] = weight
    write_tensors(folder, stored)
    return expected


def tile_ranges(weight, tile_rows, tile_cols):
    """The least and the greatest value of each tile; those at the edges may be smaller."""

    def greatest(values):
        return torch.nn.functional.max_pool2d(values[None], (tile_rows, tile_cols), ceil_mode=True)[0]

    return -greatest(-weight), greatest(weight)


def compress(weight, scheme):
    """One matrix's tensors, by the ends of their names, and its dequantized values."""
    arguments = scheme.weights
    rows, cols = weight.shape
    tile = arguments.block_structure or (
        rows if arguments.strategy == "tensor" else 1,
        arguments.group_size or cols,
    )
    low, high = tile_ranges(weight, *tile)
    state = {"weight": weight}
    if arguments.strategy == "tensor":
        low, high = low[0], high[0]
    if arguments.strategy == "tensor_group":
        state["weight_global_scale"] = generate_gparam(low.min(), high.max())
    state["weight_scale"], state["weight_zero_point"] = calculate_qparams(
        low, high, arguments, state.get("weight_global_scale")
    )
    compressor = BaseCompressor.get_value_from_registry(scheme.format)
    state = compressor.compress(state, scheme)
    return state, compressor.decompress(state, scheme)["weight"]


def make_scheme(**fields):
    scheme = QuantizationScheme(**fields)
    scheme.format = infer_module_format(torch.nn.Linear, scheme).value
    return scheme


def write_compressed_tensors(folder, groups):
    """`groups` maps patterns of modules' names to the fields of their scheme. The first match counts."""
    schemes = {
        f"group_{index}": make_scheme(targets=[f"re:{pattern}"], **fields)
        for index, (pattern, fields) in enumerate(groups.items())
    }

    def convert(name, weight):
        scheme = next(s for s in schemes.values() if match_name(name.removesuffix(".weight"), s.targets[0]))
        if weight.dim() == 2:
            state, values = compress(weight, scheme)
        else:
            states, values = zip(*(compress(expert, scheme) for expert in weight), strict=True)
            state = {key: torch.stack([each[key] for each in states]) for key in states[0]}
            values = torch.stack(values)
        return {name + key.removeprefix("weight"): part for key, part in state.items()}, values

    expected = rewrite(folder, convert, "|".join(groups))
    formats = {scheme.format for scheme in schemes.values()}
    config = QuantizationConfig(
        config_groups=schemes,
        format=formats.pop() if len(formats) == 1 else "mixed-precision",
        quantization_status="compressed",
    )
    ModelCompressor(quantization_config=config).update_config(folder)
    return expected


def write_fp8(folder, **settings):
    """As DeepSeek does. A matrix that is no whole number of blocks is left as it is."""
    config = transformers.FineGrainedFP8Config(**settings)
    quantizer = SimpleNamespace(quantization_config=config)

    def convert(name, weight):
        parts = Fp8Quantize(quantizer).convert({name: weight})
        if len(parts) == 1:
            return parts, weight
        return parts, Fp8Dequantize(quantizer)._dequantize_one(*parts.values(), torch.float32)

    expected = rewrite(folder, convert)
    edit_json(folder / "config.json", quantization_config=config.to_dict())
    return expected


def round_to_groups(weight, group_of_column, symmetric):
    """Codes from 0 to 15, and a zero point and a scale for each row of each group."""
    groups = [weight.float()[:, group_of_column == group] for group in group_of_column.unique()]
    high = torch.stack([group.abs().amax(1) if symmetric else group.amax(1) for group in groups], 1).clamp(
        min=0
    )
    low = -high if symmetric else torch.stack([group.amin(1) for group in groups], 1).clamp(max=0)
    scales = ((high - low) / 15).clamp(min=1e-5).to(weight.dtype)
    zeros = torch.full_like(low, 8) if symmetric else (-low / scales).round().clamp(0, 15)
    codes = (weight.float() / scales[:, group_of_column]).round() + zeros[:, group_of_column]
    return codes.clamp(0, 15), zeros, scales


def words(codes):
    """Eight neighbours in a row to each, the first in the lowest bits."""
    return pack_to_int32((codes - 8).to(torch.int8), 4)


def column_groups(cols, group_size, shuffle=False):
    groups = torch.arange(cols) // (cols if group_size == -1 else group_size)
    return groups[torch.randperm(cols)] if shuffle else groups


def write_awq(folder, group_size):
    """AutoAWQ needs a GPU's libraries, so the values are as compressed-tensors reads the format."""
    config = {
        "quant_method": "awq",
        "bits": 4,
        "group_size": group_size,
        "zero_point": True,
        "version": "gemm",
    }
    scheme = make_scheme(targets=[], weights={"num_bits": 4, "symmetric": False, "group_size": group_size})

    def interleaved(codes):
        return words(codes.T.unflatten(1, (-1, 4, 2)).transpose(2, 3).flatten(1))

    def convert(name, weight):
        codes, zeros, scales = round_to_groups(weight, column_groups(weight.shape[1], group_size), False)
        parts = {"qweight": interleaved(codes), "qzeros": interleaved(zeros), "scales": scales.T}
        converted = AutoAWQConverter.from_autoawq_config(config).process(
            {f"m.{k}": v for k, v in parts.items()}
        )
        state = {key.removeprefix("m."): part for key, part in converted.items()}
        values = BaseCompressor.get_value_from_registry(scheme.format).decompress(state, scheme)["weight"]
        return {name.removesuffix("weight") + key: part for key, part in parts.items()}, values

    expected = rewrite(folder, convert)
    edit_json(folder / "config.json", quantization_config=config)
    return expected


def write_gptq(folder, group_size, sym=False, desc_act=False, checkpoint_format="gptq", pattern=PROJECTIONS):
    """GPTQ's packages are too heavy to install for this, so the values are those that were packed."""
    torch.manual_seed(0)

    def convert(name, weight):
        groups = column_groups(weight.shape[1], group_size, desc_act)
        codes, zeros, scales = round_to_groups(weight, groups, sym)
        parts = {
            "qweight": words(codes).T,
            "qzeros": words(zeros.T) - (0x11111111 if checkpoint_format == "gptq" else 0),
            "scales": scales.T,
            "g_idx": groups.int(),
        }
        values = (codes - zeros[:, groups]).to(weight.dtype) * scales[:, groups]
        return {name.removesuffix("weight") + key: part for key, part in parts.items()}, values

    expected = rewrite(folder, convert, pattern)
    config = {"quant_method": "gptq", "bits": 4, "group_size": group_size, "sym": sym, "desc_act": desc_act}
    edit_json(folder / "config.json", quantization_config=config | {"checkpoint_format": checkpoint_format})
    return expected
