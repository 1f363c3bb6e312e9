"""A Flax model as a pure function of its arrays, and how modules are called."""
