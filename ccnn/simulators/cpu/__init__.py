"""Generated vector kernels for the CPU."""
