"""Covariance structures: what the parameters of a random term mean."""

from .structures import Diagonal, OneCorrelation, Structure, Unstructured, spectrum, structure_named

__all__ = ["Diagonal", "OneCorrelation", "Structure", "Unstructured", "spectrum", "structure_named"]
