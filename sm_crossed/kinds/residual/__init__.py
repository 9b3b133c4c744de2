"""A linear model whose residuals are correlated, have a model for their variance, or have a known covariance.

`fit.fit_residual` goes from a design to its standard errors:

1. `layout` says which parameters the residuals have, and gives their `correlation`: a `series`, `visits`' matrices,
   or a known one. Known sampling variances are weights beside a σ² of 1, and have no parameters.
2. `setup` turns the design into the engine's `problem`, and finds a start.
3. `likelihood` is the deviance at one state, with its gradient. `visits` has a faster form for plain trials.
4. `objective` adds the Hessian, searches for the optimum, and refuses a model that has none.
5. `fit` reads β and its covariance there. `ResidualFit._changes` inverts the Hessian, for the other errors and the df.

`parameters` names the estimates, and `response` has the residuals' distribution for simulation and prediction.
"""
