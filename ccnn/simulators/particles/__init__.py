"""The law as interacting particles."""
