"""The factorisation for models whose later stages are too large to be dense. docs/large-models.md describes it."""
