"""Summaries, printed tables and plots."""
