"""Between statsmodels' conventions and this package's terms, in both directions."""
