"""Time stepping that particles and grids have in common."""
