"""The benchmarks of training on a GPU: `make bench-gpu`."""
