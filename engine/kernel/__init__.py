"""The CPU kernel, in C++ under src/, and its binding."""
