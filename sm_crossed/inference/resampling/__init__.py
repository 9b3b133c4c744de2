"""What rests on many refits: the bootstrap, power and influence."""
