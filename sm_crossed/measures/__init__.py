"""Descriptions of a fitted model: its variances and effects, its singularity, and what it explains."""
