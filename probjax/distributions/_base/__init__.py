"""The base classes of distributions, and the arithmetic and checks that all families share."""
