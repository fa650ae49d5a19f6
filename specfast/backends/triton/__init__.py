"""The back end that runs the Triton kernels in kernels/."""
