"""Tests of several coefficients at once: by F or χ², and by likelihood ratios."""
