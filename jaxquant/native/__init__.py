"""Runs code written in Python at native speed inside `jit`. It knows nothing of quantization.

Only `primitive` is imported up front. The rest loads LLVM, when a program first needs a kernel.
"""
