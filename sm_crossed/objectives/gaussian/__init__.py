"""The deviance of a linear model with independent residuals."""
