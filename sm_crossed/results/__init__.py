"""The public results, whose methods delegate."""
