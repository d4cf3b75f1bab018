"""The training code that the MDN and the cylindrical network share."""
