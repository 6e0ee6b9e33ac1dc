"""The compiled kernel as ctypes sees it. The structures mirror src/kernel.h."""

import ctypes
import enum
import functools
import importlib.util
import itertools
import weakref
from ctypes import POINTER, Structure, c_char_p, c_float, c_int, c_int32, c_void_p
from typing import Any


def _fields(kind: Any, names: str) -> list[tuple[str, Any]]:
    return [(name, kind) for name in names.split()]


class WeightFormat(enum.IntEnum):
    FLOAT32 = 0
    FLOAT16 = 1
    BFLOAT16 = 2
    CODED_BFLOAT16 = 3
    """The same weights in less memory. Activations may be rounded to bfloat16."""
    INT8 = 4


class Source(Structure):
    _fields_ = _fields(c_void_p, "weights bias") + _fields(c_int32, "format outputs inputs gated")


class Matrix(Structure):
    _fields_ = _fields(c_void_p, "panels bias") + _fields(c_int32, "format outputs inputs")


class Layer(Structure):
    _fields_ = (
        _fields(c_void_p, "attention_norm mlp_norm query_norm key_norm")
        + _fields(Matrix, "qkv out gate_up down")
        + _fields(c_int32, "window")
    )


class Model(Structure):
    _fields_ = (
        _fields(c_int32, "caches_floats hidden heads kv_heads head_dim layer_count")
        + _fields(c_float, "norm_epsilon rotary_scale")
        + _fields(c_void_p, "frequencies final_norm")
        + _fields(POINTER(Layer), "layers")
        + _fields(Matrix, "embedding lm_head")
        + _fields(c_void_p, "cache")
    )


class CStepInput(Structure):
    _fields_ = _fields(c_int32, "rows span_count wanted_count replaced_count") + _fields(
        c_void_p, "tokens positions spans pages wanted replaced embeddings"
    )


class Probs(Structure):
    _fields_ = _fields(c_void_p, "scores weights sums") + _fields(c_int32, "count")


@functools.cache
def library() -> ctypes.CDLL | None:
    """None where torchberry was installed with no compiler."""
    spec = importlib.util.find_spec(f"{__package__}._native")
    return open_library(spec.origin) if spec and spec.origin else None


def open_library(file: str) -> ctypes.CDLL:
    kernel = ctypes.CDLL(file)
    kernel.instruction_set_name.restype = c_char_p
    kernel.open_workspace.restype = c_void_p
    kernel.close_workspace.argtypes = [c_void_p]
    kernel.pack.argtypes = [c_int, c_void_p, POINTER(Source), c_int, POINTER(Matrix)]
    kernel.step.argtypes = [c_int, c_void_p, POINTER(Model), POINTER(CStepInput), c_void_p]
    kernel.multiply.argtypes = [c_int, c_void_p, POINTER(Matrix), c_void_p, c_int, c_void_p]
    kernel.weigh.argtypes = [c_int, POINTER(Probs), c_float, c_float]
    kernel.keep_ahead.argtypes = [c_int, POINTER(Probs), c_float, c_int]
    return kernel


def instruction_sets() -> list[str]:
    """Those that this processor runs, the fastest first."""
    kernel = library()
    if kernel is None:
        return []
    names = map(kernel.instruction_set_name, itertools.count())
    return [name.decode() for name in itertools.takewhile(bool, names)]


class Workspace:
    """The kernel's threads, buffers and packed matrices, and its functions on them."""

    def __init__(self, instruction_set: str, threads: int) -> None:
        kernel = library()
        assert kernel is not None
        space = kernel.open_workspace(threads)
        # Not at exit: the engine's thread may be in the middle of a step then.
        weakref.finalize(self, kernel.close_workspace, space).atexit = False
        index = instruction_sets().index(instruction_set)
        self.pack = functools.partial(kernel.pack, index, space)
        self.step = functools.partial(kernel.step, index, space)
        self.multiply = functools.partial(kernel.multiply, index, space)


class Passes:
    """The sampler's passes over a row of scores. They run on the caller's thread."""

    def __init__(self, instruction_set: str) -> None:
        kernel = library()
        assert kernel is not None
        index = instruction_sets().index(instruction_set)
        self.weigh = functools.partial(kernel.weigh, index)
        self.keep_ahead = functools.partial(kernel.keep_ahead, index)
