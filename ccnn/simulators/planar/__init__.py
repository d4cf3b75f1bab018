"""The representation of a law on a moving lattice, for `solve` with `dim == 2`."""
