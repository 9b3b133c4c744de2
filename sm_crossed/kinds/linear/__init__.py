"""A linear model with independent residuals. Read `likelihood`, `optimum` and `fit`, with docs/method.md."""
