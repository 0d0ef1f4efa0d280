"""Named arrays as ArviZ data, for ArviZ 0.23 and 1.x alike."""

import warnings
from collections.abc import Collection, Mapping
from typing import Any

from ..execution.vmap import Values

_WITHOUT_DRAWS = "observed_data", "constant_data"
_FROM_POSTERIOR = "posterior", "posterior_predictive", "log_likelihood", "sample_stats"
Dims = Mapping[str, list[str | None]]


def arviz() -> Any:
    with warnings.catch_warnings():  # 0.23 announces its successor when it is imported
        warnings.simplefilter("ignore", FutureWarning)
        import arviz
    return arviz


def _free(name: str, taken: Collection[str]) -> str:
    return _free(f"{name}_", taken) if name in taken else name


def from_groups(
    groups: Mapping[str, Values],
    dims: Dims,
    num_chains: int = 1,
    likelihood_dims: Dims | None = None,
) -> Any:
    """An `InferenceData` or a `DataTree`, in which no name hides or pads another.

    Args:
        groups: Draws have one leading axis, along which the chains follow one another.
        dims: For a variable, the names of those of its first axes that have one.
        likelihood_dims: Replaces some of those in the group "log_likelihood".
    """
    az = arviz()
    is_old = az.__version__.startswith("0.")

    def legal(name: str) -> str:
        return name if is_old else name.replace("/", "_")  # a tree reads it as a path

    variables = list(dict.fromkeys(name for values in groups.values() for name in values))
    names: dict[str, str] = {}
    for name in sorted(
        variables, key=lambda name: legal(name) != name or name in ("chain", "draw")
    ):
        names[name] = _free(legal(name), {"chain", "draw", *names.values()})
    axes: dict[tuple[str, int], str] = {}  # one dimension for each name and size

    def axis_name(dims: Dims, variable: str, axis: int, size: int) -> str:
        wanted = [*dims.get(variable, ()), *[None] * (axis + 1)][axis]
        key = legal(wanted or f"{names[variable]}_dim_{axis}"), size
        if key not in axes:
            axes[key] = _free(key[0], {"chain", "draw", *names.values(), *axes.values()})
        return axes[key]

    def convert(chosen: Mapping[str, Values], dims: Dims) -> Any:
        arrays: dict[str, dict[str, Any]] = {group: {} for group in chosen}
        named = {}
        for group, values in chosen.items():
            for name, value in values.items():
                shape = value.shape if group in _WITHOUT_DRAWS else value.shape[1:]
                if group not in _WITHOUT_DRAWS:
                    value = value.unflatten(0, (num_chains if group in _FROM_POSTERIOR else 1, -1))
                arrays[group][names[name]] = value.detach().cpu().numpy()
                if shape:
                    named[names[name]] = [axis_name(dims, name, *item) for item in enumerate(shape)]
        # The two versions read each other's form of this call wrongly.
        return az.from_dict(**arrays, dims=named) if is_old else az.from_dict(arrays, dims=named)

    result = convert(
        {group: v for group, v in groups.items() if v and group != "log_likelihood"}, dims
    )
    if groups.get("log_likelihood"):  # its variables have fewer axes than their namesakes
        own = convert(
            {"log_likelihood": groups["log_likelihood"]}, {**dims, **(likelihood_dims or {})}
        )
        result["log_likelihood"] = own["log_likelihood"]
    return result
