"""The deviance of each kind of model, with its derivatives, its optimum and its profiles."""
