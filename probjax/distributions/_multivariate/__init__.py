"""Families of vectors and matrices, a file for each, and their linear algebra."""
