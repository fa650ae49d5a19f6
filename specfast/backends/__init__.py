"""The Backend protocol, the weight formats, and the reference, cpu and triton back ends."""
