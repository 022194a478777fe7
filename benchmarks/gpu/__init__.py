"""Checks the CUDA paths and measures them. See __main__.py."""
