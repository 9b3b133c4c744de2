"""Predictors, the terms that they are made of, and the builder that makes those from a formula."""
