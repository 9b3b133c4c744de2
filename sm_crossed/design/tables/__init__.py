"""The caller's table, and its columns as numbers or labels."""
