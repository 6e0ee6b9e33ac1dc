"""Adapters that PEFT makes and saves."""

import copy

import torch
from peft import LoraConfig, get_peft_model


def save_adapter(folder, base, seed=0, vocabulary=256, **options):
    """Returns PEFT's model, after one step of training. It leaves `base` as it is."""
    torch.manual_seed(seed)
    config = LoraConfig(**{"r": 4, "lora_alpha": 8, "target_modules": "all-linear"} | options)
    model = get_peft_model(copy.deepcopy(base), config)
    text = torch.randint(vocabulary, (2, 12))
    model(text, labels=text).loss.backward()
    torch.optim.Adam((each for each in model.parameters() if each.requires_grad), 0.1).step()
    model.save_pretrained(folder)
    return model.eval()
