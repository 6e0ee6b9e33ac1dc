"""Compiles the CPU kernel. Everything else about the build is in pyproject.toml."""

import os
from concurrent.futures import ThreadPoolExecutor
from glob import glob
from typing import Any

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

KERNEL = "engine/kernel/src"


class ParallelBuild(build_ext):
    """setuptools compiles an extension's files in turn, and each kernel takes about a minute."""

    def build_extension(self, extension: Extension) -> None:
        compile_in_turn = self.compiler.compile

        def compile_at_once(sources: list[str], **options: Any) -> list[str]:
            with ThreadPoolExecutor(os.cpu_count()) as pool:
                return list(pool.map(lambda each: compile_in_turn([each], **options)[0], sources))

        self.compiler.compile = compile_at_once
        super().build_extension(extension)


setup(
    cmdclass={"build_ext": ParallelBuild},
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
