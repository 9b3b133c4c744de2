"""Fitted models of every kind, behind the one interface that inference, measures and reports use."""
