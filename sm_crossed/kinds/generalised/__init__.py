"""A model whose response has a family and a link. docs/method-generalised.md has the algebra.

`setup` turns a design into the engine's `problem`. `laplace` finds the modes and the deviance at one state, `objective`
adds its Hessian, and `search` finds its minimum. One of the `integrators`, `quadrature` or `propagation`, goes on from
there. `optimum` gathers what is known at the end, `small_sample` corrects its errors, and `fit` is the result.
Where the dispersion or the zeros have random effects, `stacked` makes the problem.
"""
