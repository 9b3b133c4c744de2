"""A linear model with independent residuals. docs/method.md follows one of its Newton steps."""
