"""Runs a loaded model: the KV pool, forward batches, graph replay, sampling and verification."""
