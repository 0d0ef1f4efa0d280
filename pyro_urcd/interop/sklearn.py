"""A scikit-learn estimator around `fit`."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import torch

from .. import frames
from ..training import fit
from .extras import optional

with optional("sklearn"):
    from sklearn.base import BaseEstimator, RegressorMixin
    from sklearn.utils import check_random_state
    from sklearn.utils.validation import check_array, check_is_fitted, validate_data


class MixtureRegressor(RegressorMixin, BaseEstimator):
    """Predicts the whole distribution of one or several outputs.

    The arguments are those of `fit`, with `random_state` for its seed. A frame may have gaps,
    and text, categorical and boolean columns.

    Attributes:
        law_: The fitted `ConditionalMixture`.
    """

    def __init__(
        self,
        *,
        support: Any = None,
        categorical: Sequence[Any] = (),
        steps: int | None = None,
        max_time: float | None = None,
        random_state: Any = None,
    ) -> None:
        self.support = support
        self.categorical = categorical
        self.steps = steps
        self.max_time = max_time
        self.random_state = random_state

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        tags.input_tags.allow_nan = True
        return tags

    def _inputs(self, x: Any, reset: bool) -> Any:
        """Frames pass as they are, since `fit` reads their columns by kind and by name."""
        options = {"ensure_all_finite": "allow-nan", "ensure_min_samples": 2 if reset else 1}
        if frames.column_names("X", x) is None:
            return validate_data(self, x, reset=reset, **options)
        if not reset:
            x = frames.select("X", x, self.law_.signature.arguments[0].columns)
        return validate_data(self, x, reset=reset, skip_check_array=True)

    def fit(self, X: Any, y: Any, **options: Any) -> Self:
        """`options` go to `fit`. Its `sample_weight` weights the loss; rows are not repeated."""
        if y is None:
            raise ValueError(
                f"{type(self).__name__} requires y to be passed, but the target y is None"
            )
        options = {"progress": False, **self.get_params(), **options}
        seed = int(check_random_state(options.pop("random_state")).randint(2**31))
        x, y = (
            self._inputs(X, reset=True),
            check_array(y, ensure_2d=False, dtype=np.float64, input_name="y"),
        )
        self.law_ = fit(x, y[:, 0] if y.shape[1:] == (1,) else y, seed=seed, **options).double()
        return self

    def predict_distribution(self, X: Any) -> Any:
        """A Pyro distribution with one batch member for each row."""
        check_is_fitted(self)
        return self.law_(self._inputs(X, reset=False))

    def predict(self, X: Any) -> np.ndarray:
        """The mean."""
        return self.predict_distribution(X).mean.numpy()

    def predict_quantiles(self, X: Any, quantiles: Any = (0.05, 0.5, 0.95)) -> np.ndarray:
        """Quantiles `(rows, levels)`; for several outputs `(rows, outputs, levels)`."""
        law, levels = (
            self.predict_distribution(X),
            torch.as_tensor(np.array(quantiles, float)).reshape(-1, 1),
        )
        if not law.event_shape:
            return law.icdf(levels).T.numpy()
        return np.stack([law.marginal(i).icdf(levels).T for i in range(law.event_shape[0])], 1)
