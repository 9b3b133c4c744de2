"""Marginal means and trends: a grid of the predictors, functions of the estimates on it, and their comparisons."""
