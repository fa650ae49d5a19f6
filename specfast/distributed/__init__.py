"""The ranks of tensor parallelism and their exchanges."""
