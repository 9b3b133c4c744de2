"""Newton's method and its certificate, for any objective."""
