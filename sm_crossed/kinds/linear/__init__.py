"""A linear model with independent residuals. Read `problem`, `likelihood`, `optimum` and `fit`, with docs/method.md."""
