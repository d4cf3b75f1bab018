"""The Riccati, grid and neural solvers behind `solve_game`."""
