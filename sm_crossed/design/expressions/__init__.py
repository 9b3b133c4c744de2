"""The functions and operators of a formula's variables."""
