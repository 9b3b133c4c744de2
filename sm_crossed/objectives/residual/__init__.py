"""The Gaussian deviance with correlated residuals, or with a model for their variance."""
