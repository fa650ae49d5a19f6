"""The description of a decoder, the families that fill it in, and its forward pass."""
