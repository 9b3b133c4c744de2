"""Arrays in; the optimum, its derivatives and its certificate out. docs/method.md has the algebra."""
