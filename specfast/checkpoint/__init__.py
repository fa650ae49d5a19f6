"""Reads a hub id or a folder as a config and named tensors."""
