"""Steps that absorb or reflect, on a grid and for particles."""
