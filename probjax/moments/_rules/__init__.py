"""The moments of each kind of operation."""
