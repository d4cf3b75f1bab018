"""The cylindrical network, which learns functionals of a state and a law."""
