"""Predictive distributions for scikit-learn's diabetes data (Efron et al., 2004)."""

from sklearn.datasets import load_diabetes
from sklearn.model_selection import train_test_split

import pyro_urcd as urcd

x, y = load_diabetes(return_X_y=True, as_frame=True, scaled=False)
x_train, x_test, y_train, y_test = train_test_split(x, y, random_state=0)

law = urcd.fit(x_train, y_train, categorical=["sex"], seed=0)
print(urcd.diagnostics.check_law(law, x_test, y_test))

low, high = law.interval(x_test[:3], coverage=0.8)
for outcome, start, end in zip(y_test[:3], low, high, strict=True):
    print(f"progression {outcome:.0f}, predicted between {start:.0f} and {end:.0f}")
