"""The kinds of sublayer. Each file has one kind's config, tensors, cache spec and forward pass."""
