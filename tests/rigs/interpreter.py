"""Importing this has Triton use its interpreter where there is no GPU.

Triton decides when it is first imported, and transformers' model code imports it.
"""

import os

import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
