"""Compiles the CPU kernel. Everything else about the build is in pyproject.toml."""

from glob import glob

from setuptools import Extension, setup

KERNEL = "engine/kernel/src"

setup(
    ext_modules=[
        Extension(
            "torchberry.engine.kernel._native",
            sources=sorted(glob(f"{KERNEL}/*.cpp")),
            depends=sorted(glob(f"{KERNEL}/*.h")),
            # Contraction is off, so that the compiler cannot round one tile unlike another.
            extra_compile_args=[
                *("-std=c++17", "-O3", "-g0", "-pthread", "-fvisibility=hidden"),
                *("-ffp-contract=off", "-fno-math-errno", "-fno-strict-aliasing", "-Wno-psabi"),
            ],
            extra_link_args=["-pthread"],
            optional=True,  # with no compiler, the torch path serves
        )
    ],
)
