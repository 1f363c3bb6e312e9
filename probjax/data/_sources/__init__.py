"""Sources of batches: arrays and iterables, read in order and resumed at any step."""
