"""Simulation of the game with finitely many players, and its Nash gap."""
