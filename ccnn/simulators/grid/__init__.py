"""The law as masses on a one-dimensional grid."""
