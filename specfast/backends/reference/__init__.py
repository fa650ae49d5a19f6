"""The back end in eager PyTorch, against which the others are tested."""
