"""From factors and numbers to columns: contrasts, their names, and their products."""
