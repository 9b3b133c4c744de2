"""The factorisation for models whose later stages are too large to be dense. docs/method.md describes it."""
