"""How a process that computes on a GPU sets up torch."""

import torch


def use_gpu(device: torch.device) -> None:
    torch.cuda.set_device(device)
    # cuBLAS may otherwise add the parts of a long sum in 16 bits.
    torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False
    torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = False
    # cuDNN builds a plan for each new length of context, and every step has new ones.
    torch.backends.cuda.enable_cudnn_sdp(False)
