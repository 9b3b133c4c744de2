"""The deviance of a generalised model, by Laplace's approximation."""
