"""Reads the quantised matrices of safetensors checkpoints."""
