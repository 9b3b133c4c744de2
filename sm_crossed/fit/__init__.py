"""What every kind of fitted model shares: the one interface that inference, measures and reports use."""
