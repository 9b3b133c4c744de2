"""The members of stock's results that no mixed model can have."""

from typing import Any, NoReturn


def _refused(name: str) -> Any:
    def refuse(self: Any) -> NoReturn:
        raise NotImplementedError(
            f"{name} treats rows as independent, which they are not. Use cov_params() or parametric_bootstrap()."
        )

    return property(refuse)


class WithoutRowScores:
    """The members of statsmodels' results that need a likelihood that is a sum over rows."""

    score_obsv, covjac, covjhj, bsejac, bsejhj = map(_refused, ("score_obsv", "covjac", "covjhj", "bsejac", "bsejhj"))

    def get_nlfun(self, fun: Any) -> NoReturn:
        raise NotImplementedError("Use parametric_bootstrap(n, statistic=fun) for a function of the parameters.")
