"""Writes the tiny checkpoints beside it, each with its format's own library.

Each folder's values.json has a digest of every quantized matrix, as that library widens it to
float32. The libraries are too heavy for CI, so install one apart and name its checkpoints:

    pip install --target LIBRARY gptqmodel==7.7.0
    PYTHONPATH=.:LIBRARY python tests/stored/quantized/make.py gptqmodel

The others are autoawq==0.2.9, compressed-tensors==0.21.0 and, as `compressed-tensors-0.12`,
compressed-tensors==0.12.2, which still wrote a g_idx.
"""

import json
import shutil
import sys
import tempfile
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from tests.rigs.models import byte_tokenizer
from tests.rigs.quantized import STORED, digest, tiny_model


def keep(name, config, tensors, values):
    shutil.rmtree(folder := STORED / name, ignore_errors=True)
    folder.mkdir()
    digests = {f"{layer}.weight": digest(each) for layer, each in values.items()}
    for file, content in (("config", config), ("values", digests)):
        (folder / f"{file}.json").write_text(json.dumps(content, indent=1) + "\n")
    save_file({n: t.contiguous() for n, t in tensors.items()}, folder / "model.safetensors")


def saved(folder):
    return json.loads((folder / "config.json").read_text()), load_file(folder / "model.safetensors")


def gptq(name, family, **settings):
    """The whole of GPTQ, calibrated on random tokens."""
    from gptqmodel import BACKEND, GPTQModel, QuantizeConfig

    with tempfile.TemporaryDirectory() as plain, tempfile.TemporaryDirectory() as out:
        tiny_model(plain, family, torch.float16, pad_token_id=0)
        tokenizer = byte_tokenizer()
        tokenizer.pad_token = tokenizer.eos_token = "!"  # which is within the small vocabulary
        tokenizer.save_pretrained(plain)
        how = QuantizeConfig(device="cpu", offload_to_disk=False, **settings)
        model, ones = GPTQModel.load(plain, how), torch.ones(1, 64).long()
        texts = [torch.randint(40, (1, 64)) for _ in range(8)]
        model.quantize([{"input_ids": text, "attention_mask": ones} for text in texts])
        model.save(out)
        model, values = (
            GPTQModel.load(out, backend=BACKEND.TORCH, device="cpu", dtype=torch.float16),
            {},
        )
        for layer, module in model.model.named_modules():
            if hasattr(module, "qweight"):
                module.scales = module.scales.float()
                values[layer] = module.dequantize_weight().T
        config, tensors = saved(Path(out))
        config["quantization_config"].pop("meta")  # which has this machine's paths
        keep(name, config, tensors, values)


def awq(name, family):
    """AutoAWQ's rounding and packing, without its search for scales."""
    from types import SimpleNamespace

    from awq.models._config import AwqConfig
    from awq.modules.linear.gemm import WQLinear_GEMM
    from awq.quantize.quantizer import AwqQuantizer
    from awq.utils.packing_utils import dequantize_gemm

    with tempfile.TemporaryDirectory() as folder:
        model, values = tiny_model(folder, family, torch.float16).half(), {}
        config, _ = saved(Path(folder))
    how = SimpleNamespace(group_size=32, zero_point=True, w_bit=4)
    for layer, module in list(model.named_modules()):
        if layer.endswith("_proj"):
            module.weight.data, *rest = AwqQuantizer.pseudo_quantize_tensor(how, module.weight.data)
            packed = WQLinear_GEMM.from_linear(module, 4, 32, False, *(each.T for each in rest))
            model.set_submodule(layer, packed)
            parts = packed.qweight, packed.qzeros, packed.scales.float()
            values[layer] = dequantize_gemm(*parts, 4, 32).T
    config["quantization_config"] = AwqConfig(q_group_size=32).to_transformers_dict()
    keep(name, config, model.state_dict(), values)


def rounded(model, groups, ignore=("lm_head",), **more):
    """Compresses a model in place with compressed-tensors, each scale from its weights' range."""
    from compressed_tensors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
    from compressed_tensors.quantization.utils import calculate_qparams

    groups = {f"group_{index}": group for index, group in enumerate(groups)}
    apply_quantization_config(
        model, QuantizationConfig(config_groups=groups, ignore=ignore, **more)
    )
    for module in model.modules():
        for name, value in module.named_parameters(recurse=False):
            if name.endswith("_scale"):
                value.data.fill_(1)
        if not (how := getattr(getattr(module, "quantization_scheme", None), "weights", None)):
            continue
        weight, grid = module.weight.data, (*module.weight_scale.shape, 1)[:2]
        if hasattr(module, "weight_g_idx"):  # alike for the same inputs, as calibration makes it
            order = torch.randperm(weight.shape[1], generator=torch.Generator().manual_seed(0))
            module.weight_g_idx.data[order] = torch.arange(len(order)).int() // how.group_size
            weight = weight[:, order]
        tile = how.block_structure or (len(weight) // grid[0], weight.shape[1] // grid[1])
        low, high = (
            sign * torch.max_pool2d(sign * weight[None], tile, ceil_mode=True)[0]
            for sign in (-1, 1)
        )
        scales, zeros = calculate_qparams(low, high, how)
        module.weight_scale.data.copy_(scales.view_as(module.weight_scale))
        if hasattr(module, "weight_zero_point"):
            module.weight_zero_point.data.copy_(zeros.view_as(module.weight_zero_point))
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    return compressor


def compressed(name, family, *groups, **more):
    with tempfile.TemporaryDirectory() as folder:
        tiny_model(folder, family, torch.bfloat16)
        model = AutoModelForCausalLM.from_pretrained(folder)
        compressor = rounded(model, groups, **more)
        compressor.update_config(folder)
        config, _ = saved(Path(folder))
    tensors = {name: each.clone() for name, each in model.state_dict().items()}
    layers = {n: each for n, each in model.named_modules() if hasattr(each, "weight_scale")}
    for module in layers.values():
        module.weight_scale.data = module.weight_scale.data.float()
    compressor.decompress_model(model)
    keep(name, config, tensors, {layer: module.weight.data for layer, module in layers.items()})


def group(bits, strategy, targets=("Linear",), inputs=None, **weights):
    weights |= {"num_bits": bits, "strategy": strategy}
    return {"targets": list(targets), "weights": weights, "input_activations": inputs}


def with_gptqmodel():
    gptq("gptq-act-order", "qwen2", bits=4, group_size=32, desc_act=True, sym=False)
    by_row = {"group_size": -1, "act_group_aware": False}
    gptq("gptq-v2-8-bits", "llama", bits=8, sym=False, format="gptq_v2", **by_row)
    gptq("gptq-experts", "qwen3_moe", bits=4, group_size=16, sym=True)
    own = {r".*\.k_proj": {"bits": 8}, r".*\.o_proj": {"group_size": 16}, r"-:.*\.up_proj": {}}
    gptq("gptq-dynamic", "llama", bits=4, group_size=64, desc_act=True, sym=True, dynamic=own)


def with_compressed_tensors():
    fp8, int8 = {"num_bits": 8, "type": "float"}, {"num_bits": 8, "symmetric": False}
    compressed("ct-int4-zeros", "phi3", group(4, "group", group_size=16, symmetric=False))
    compressed("ct-int8-plain", "llama", group(8, "channel", inputs=int8, symmetric=False))
    tensor = group(8, "tensor", inputs=fp8, type="float")
    compressed("ct-fp8-tensor", "qwen2", tensor, kv_cache_scheme=fp8)
    blocks = group(8, "block", inputs=fp8, type="float", block_structure=[48, 48])
    compressed("ct-fp8-block", "phi3", blocks)
    mixed = (
        group(4, "group", group_size=32),
        group(8, "channel", ["re:.*mlp.*"], symmetric=False),
        group(8, "tensor", ["lm_head"], symmetric=False),
        group(4, "group", ["Embedding"], group_size=2),
    )
    compressed("ct-mixed", "llama", *mixed, ignore=["re:.*v_proj"])


MAKERS = {
    "gptqmodel": with_gptqmodel,
    "autoawq": lambda: awq("awq", "qwen2"),
    "compressed-tensors": with_compressed_tensors,
    "compressed-tensors-0.12": lambda: compressed(
        "ct-act-order", "llama", group(4, "group", group_size=16, actorder="group")
    ),
}

if __name__ == "__main__":
    MAKERS[sys.argv[1]]()
