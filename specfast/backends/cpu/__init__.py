"""The back end that runs the C++ kernels in csrc/."""
