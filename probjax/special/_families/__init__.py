"""Special functions that only a few families need."""
