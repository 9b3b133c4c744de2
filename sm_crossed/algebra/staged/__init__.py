"""Exact elimination in stages of dense blocks, which most models use. docs/method.md describes it."""
