"""Fitting an MDN to an equation, to supplied laws, to shards or to a panel."""
