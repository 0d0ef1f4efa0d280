"""`amortize`: train once on a model's simulations, and then answer any data set."""

import copy
import dataclasses
import os
import time
import warnings
from collections.abc import Collection, Mapping
from typing import Any

from torch import Tensor, nn

from ...data.arrays import as_names, require_count
from ...execution.runner import resources_for
from ...model import BoundModel, LatentSpace, LogJoint
from ...model.call import Call, Model
from ...model.describing import with_roles
from ...nn import Chain, MovingGaussians
from ...seeding import seeded
from ...training.loop import History, Schedule, train
from .checks import choose_latents, refuse_unsupported
from .datasets import choose_layout
from .estimator import Estimator
from .groups import find_groups
from .guide import AmortizedGuide, can_weigh
from .pairs import Pairs, PairSource, Simulator

FAMILIES = ("joint", "chain")
_MAX_CHAIN = 16  # beyond it a chain is too slow to be worth trying
_EXAMPLE_CALLS = 200  # drawn to see which arguments vary
_SLOW_BUDGET = 20_000  # simulations, by default, of a model that runs one at a time


def amortize(
    model: Model,
    *args: Any,
    sites: Collection[str] = (),
    observed: Collection[str] = (),
    roles: Mapping[str, str] | None = None,
    encoder: str | nn.Module | None = None,
    family: str | None = None,
    num_simulations: int | None = None,
    simulations: Mapping[str, Any] | None = None,
    model_kwargs: Mapping[str, Any] | None = None,
    steps: int | None = None,
    max_time: float | None = None,
    vectorize: bool = True,
    n_jobs: int = 1,
    folder: str | os.PathLike[str] | None = None,
    progress: bool | None = None,
    seed: int | None = None,
) -> AmortizedGuide:
    """Train a guide on the model's own simulations. Ctrl-C keeps the best weights so far.

    Args:
        model: A Pyro model. If an observed site is deterministic, it needs no density.
        *args: Example arguments, whose data show which sites are observed and in what shape.
            Or one function without arguments that draws such a tuple, so that covariates
            and the number of rows vary.
        sites: The latents to infer. Correction needs all of them, the default.
        observed: Further sites to treat as observed, such as a `pyro.deterministic` one.
        roles: Overrides of what `describe` shows.
        encoder: "flat", "set", "series", or a module from data `(B, *site shape)` to features
            `(B, k)`. By default it is chosen from the model's structure.
        family: "joint" for one Gaussian mixture, "chain" for one for each coordinate given the
            earlier ones. By default a short trial of both decides.
        num_simulations: A fixed budget, for a costly model. By default every step sees fresh
            simulations; a model that cannot be vectorised gets 20,000.
        simulations: Draws of the latent and observed sites from the prior, to train on instead.
        model_kwargs: The model's keyword arguments.
        steps: The most gradient steps.
        max_time: A limit on the seconds of training, which makes the result depend on timing.
        vectorize: False runs one draw at a time.
        n_jobs: How many joblib workers share a model that runs one draw at a time; -1 for all.
            The draws do not depend on it.
        folder: Keeps finished chunks, so that the same call resumes a run that was killed.
            It implies a fixed budget.
        progress: Whether to show a bar. By default, on terminals and in notebooks.
        seed: Makes the guide repeatable, and leaves the global random state alone.
    """
    if family not in (None, *FAMILIES):
        raise ValueError(f"family must be one of {FAMILIES}, got {family!r}")
    is_function = len(args) == 1 and callable(args[0]) and not isinstance(args[0], nn.Module)
    function = args[0] if is_function else None
    if simulations is not None and (num_simulations is not None or function is not None):
        raise ValueError(
            "simulations cannot go with num_simulations, or with a function that draws the "
            "arguments"
        )
    start = time.monotonic()

    budget = require_count(
        "num_simulations", _SLOW_BUDGET if num_simulations is None else num_simulations
    )

    def draw_arguments() -> tuple[Any, ...]:
        drawn = args if function is None else function()
        return drawn if isinstance(drawn, tuple) else (drawn,)

    resources, seed = resources_for(n_jobs, folder, seed)
    with seeded(seed):
        drawn = [draw_arguments() for _ in range(1 if function is None else _EXAMPLE_CALLS)]
        calls = [Call.bind(model, arguments, model_kwargs) for arguments in drawn]
        example = max(calls, key=lambda call: sum(t.numel() for t in call.tensors.values()))
        # Copied, so that later changes in place cannot pass for the arguments of training.
        example = example.with_values({n: v.detach().clone() for n, v in example.tensors.items()})
        bound = BoundModel.inspect(model, example, with_roles(roles, observed=observed))
        bound = dataclasses.replace(bound, vectorize=vectorize)
        latents = choose_latents(bound.structure, as_names(sites))
        refuse_unsupported(bound, latents)
        space = LatentSpace(bound, latents, soft_box=True)
        simulator = Simulator(bound, space, allows_others=bool(sites))
        joint = LogJoint(bound.with_obstacle(simulator.runner.obstacle), space)
        others = [bound.bind(arguments, model_kwargs) for arguments in drawn if function]
        datasets = choose_layout(bound, others, encoder)
        draw_call = (lambda: bound.bind(draw_arguments(), model_kwargs)) if function else None
        source = PairSource(joint, simulator, datasets, draw_call, resources)
        with bound.running():
            facts: dict[str, str | int] = {"function": "amortize", "seed": seed, "size": budget}
            simulator.runner.claim(resources.folder, bound.call.values, **facts)
        fresh = simulations is num_simulations is folder is None and simulator.runner.vectorized
        if simulations is not None:
            pool = source.read(simulations)
        elif fresh:
            numbers = sum(bound.example[name].numel() for name in datasets.shapes)
            pool = source.simulate(min(max(2**23 // numbers, 4096), 2**15))
        else:
            pool = source.simulate(budget)
        schedule = _schedule(can_weigh(joint), len(pool.vectors), fresh, steps, max_time)
        module = encoder if isinstance(encoder, nn.Module) else None
        guide = _train(source, pool, fresh, family, module, schedule, start, progress)
    if guide.failure_rate > 0.001:
        warnings.warn(
            f"{source.num_failed} of {source.num_runs} simulations gave NaN or overflowed, and "
            "were left out",
            stacklevel=2,
        )
    return guide


def _schedule(
    has_weights: bool, size: int, fresh: bool, steps: int | None, max_time: float | None
) -> Schedule:
    if fresh:  # correction makes up for a shorter training
        usual = 3000 if has_weights else 10_000
        return Schedule(usual if steps is None else steps, 3e-3, 0.0, max_time, check_every=200)
    usual, decay = min(max(size // 6, 1000), 12_000), 2000 / max(size, 3000)
    check_every = min(max(size // 200, 10), 200)
    return Schedule(
        usual if steps is None else steps, 5e-3, decay, max_time, check_every, patience=8
    )


def _loss(estimator: Estimator, pairs: Pairs, pooled: bool) -> Tensor:
    """The negative log-density; it grows only slowly for pairs that lie far out in the prior."""
    losses = -estimator(pairs.data, pooled).log_prob(pairs.vectors)
    limit = losses.detach().nanmedian() + 20 + 2 * pairs.vectors.shape[1]
    return (losses.minimum(limit) + (losses - limit).clamp(min=0).log1p()).nan_to_num(0, 0).mean()


def _train(
    source: PairSource,
    pool: Pairs,
    fresh: bool,
    family: str | None,
    module: nn.Module | None,
    schedule: Schedule,
    start: float,
    progress: bool | None,
) -> AmortizedGuide:
    joint, datasets, scaling = source.joint, source.datasets, source.scaling
    usual = pool._replace(data=datasets.with_smaller_sets(pool.data))
    held = min(len(pool.vectors) // 10, 3000)
    validation, training = usual.take(slice(held)), pool.take(slice(held, None))
    groups = find_groups(joint, scaling) if datasets.kind == "flat" and can_weigh(joint) else None
    size = joint.space.size if groups is None else len(groups.shared)
    cost = max(
        pool.data.rows.shape[1] * (datasets.kind != "flat"),
        0 if groups is None else 2 * len(groups.local),
    )
    batch_size = min(512 if fresh else 256, max(2**14 // max(cost, 1), 64))
    batches = source.batches(training, batch_size, fresh)

    def build(name: str) -> Estimator:
        components = (
            Chain(8, (size,))
            if name == "chain"
            else MovingGaussians(10 if size <= 6 else 4, (size,), diagonal=size > 64)
        )
        encoder = copy.deepcopy(datasets.encoder(pool.data, module)).to(pool.vectors.device)
        # With few simulations, pooled members err less than one does.
        is_small = not fresh and len(pool.vectors) <= 30_000
        members = 3 if components.can_pool and groups is None and is_small else 1
        estimator = Estimator(encoder, components, groups, pool.data, 128 if fresh else 64, members)
        return estimator.calibrate(*usual.take(slice(held, None)))

    def run(estimator: Estimator, share: float, time_share: float) -> History:
        left = None
        if schedule.max_time is not None:
            left = max(schedule.max_time - (time.monotonic() - start), 0.1) * time_share
        own = dataclasses.replace(
            schedule, steps=max(int(share * schedule.steps), 1), max_time=left
        )
        return train(
            estimator,
            batches,
            lambda pairs: _loss(estimator, pairs, pooled=False),
            lambda: _loss(estimator, validation, pooled=True),
            own,
            progress,
        )

    names = [family] if family else list(FAMILIES[: 1 + (1 < size <= _MAX_CHAIN)])
    estimators, histories = {name: build(name) for name in names}, {}
    for name in names if len(names) > 1 else ():
        histories[name] = run(estimators[name], min(0.4, max(400 / schedule.steps, 0.15)), 0.12)
        if histories[name].stopped == "interrupted":
            break
    # The joint mixture is quicker to draw from, so the chain must be clearly better.
    family = min(
        histories,
        key=lambda n: min(histories[n].validation) + 0.03 * (n == "chain"),
        default=names[0],
    )
    interrupted = any(history.stopped == "interrupted" for history in histories.values())
    history = histories[family] if interrupted else run(estimators[family], 1, 1)
    guide = AmortizedGuide(joint, scaling, datasets, estimators[family]).eval()
    guide.remember(usual.data.take(slice(4000)))
    guide.history, guide.family = history, family
    guide.failure_rate = source.num_failed / source.num_runs
    return guide
