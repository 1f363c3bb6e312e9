"""Our distributions inside other libraries."""
