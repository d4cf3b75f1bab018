"""The solvers of games with common noise or a mean action."""
