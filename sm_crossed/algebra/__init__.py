"""The pattern of Z, its cross-products under given weights, and their factorisation."""
