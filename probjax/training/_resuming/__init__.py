"""Saving a run, telling it from other runs, and going on with it."""
