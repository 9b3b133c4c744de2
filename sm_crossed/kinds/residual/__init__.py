"""A linear model whose residuals are correlated, or have a model for their variance.

From a design to a standard error: `layout` says which parameters the residuals have, and gives their `correlation`,
which is a `series` or a matrix over `visits`. `setup` turns the design into the engine's `problem`. `likelihood` is the
deviance at one state, with a faster form for plain trials in `tabled`. `objective` differentiates it and searches for
the optimum. `fit` reads the estimates and their covariance there, `parameters` names them, and `response` has the
residuals' distribution for simulation and prediction.
"""
