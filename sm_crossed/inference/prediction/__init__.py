"""Predictions for fitted or new rows, and their errors."""
