"""The private names of torch, diffusers and accelerate that attnproc uses, in one module for each library.

tests/test_internals.py checks each of them, so it names what a new release of a library has changed.
"""
