"""A sparse Cholesky factor of the remainder, which the iterative solver uses where it is affordable."""
