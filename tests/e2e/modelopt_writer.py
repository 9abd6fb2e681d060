"""Quantizes a safetensors checkpoint in place with ModelOpt's own exporter."""

import copy
import json
import warnings

import torch
import transformers
from quantized_writers import read_tensors
from tiny_models import random_prompt

with warnings.catch_warnings(action="ignore"):
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint
    from modelopt.torch.quantization import qtensor


def dequantize(algorithm, group_size, codes, scale, scale_2):
    rows, cols = codes.shape
    cols *= 2 if codes.dtype == torch.uint8 else 1
    blocks = {-1: group_size}
    if "NVFP4" in algorithm:
        kind = qtensor.NVFP4QTensor
    elif "MX" in algorithm:
        kind = qtensor.MXFP4QTensor if "MXFP4" in algorithm else qtensor.MXFP8QTensor
    elif algorithm == "FP8_PB_WO":
        kind, scale, blocks = qtensor.FP8QTensor, scale[:, 0, :, 0], {-1: group_size, -2: group_size}
    else:
        kind, scale, blocks = qtensor.FP8QTensor, scale.reshape(-1, 1), None
    tensor = kind(torch.Size([rows, cols]), torch.float32, codes)
    return tensor.dequantize(scale=scale, double_scale=scale_2, block_sizes=blocks)


def write_modelopt(folder, recipe, *more_rules):
    """`recipe` names one of the package's. Returns every weight as the package dequantizes it, in float32."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, experts_implementation="eager")
    config = copy.deepcopy(getattr(mtq, f"{recipe}_CFG"))
    config["quant_cfg"] += more_rules
    with warnings.catch_warnings(action="ignore"):
        mtq.quantize(model, config, lambda model: model(torch.tensor([random_prompt(64)])))
        export_hf_checkpoint(model, export_dir=folder / "exported")
    for name in ("model.safetensors", "config.json", "hf_quant_config.json"):
        (folder / "exported" / name).replace(folder / name)

    settings = json.loads((folder / "hf_quant_config.json").read_text())["quantization"]
    stored = read_tensors(folder)
    expected = {name: tensor for name, tensor in stored.items() if name.endswith((".weight", ".bias"))}
    for name, codes in expected.items():
        if f"{name}_scale" in stored:
            own = settings.get("quantized_layers", {}).get(name.removesuffix(".weight"), settings)
            scales = stored[f"{name}_scale"], stored.get(f"{name}_scale_2")
            expected[name] = dequantize(own["quant_algo"], own.get("group_size"), codes, *scales)
    return expected


def rules_of(recipe, modules="*"):
    """The rules with which a recipe turns rounding on, for those modules alone."""
    rules = [rule for rule in getattr(mtq, f"{recipe}_CFG")["quant_cfg"] if "cfg" in rule]
    return [rule | {"quantizer_name": modules + rule["quantizer_name"], "enable": True} for rule in rules]
