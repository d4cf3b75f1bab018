"""The mixture density network (MDN) that predicts conditional laws, and its training."""
