"""Times plain against speculative decoding, for `specfast bench` and for the benchmarks."""
