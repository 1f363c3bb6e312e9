"""The records of a propagation: uncertain arrays, deferred expressions and their pullback."""
