"""Terms and a data frame in; checked arrays, and a recipe that codes new data the same way, out."""
