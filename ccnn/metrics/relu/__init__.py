"""Function classes of ReLU networks, and the searches for their integral probability metrics."""
