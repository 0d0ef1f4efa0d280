"""Inference from NumPy black boxes: rounds of 1000 runs, and `amortize` on 10,000."""

import argparse
import warnings
from pathlib import Path

import black_boxes
import numpy as np
import torch
from sklearn.ensemble import RandomForestClassifier
from sklearn.model_selection import KFold, cross_val_score
from sklearn.neural_network import MLPClassifier
from timing import row, seconds, table

import pyro_urcd as urcd


def c2st(reference, draws, forest=False):
    """sbibm's own test; or that with a random forest, which later papers use."""
    points = ((torch.cat([reference, draws]) - reference.mean(0)) / reference.std(0)).numpy()
    labels, width = np.repeat([0, 1], [len(reference), len(draws)]), 10 * points.shape[1]
    classifier = MLPClassifier((width, width), max_iter=10_000, random_state=1)
    classifier = RandomForestClassifier(random_state=1) if forest else classifier
    folds = KFold(5, shuffle=True, random_state=1)
    return cross_val_score(classifier, points, labels, cv=folds, scoring="accuracy").mean()


def rounds(options):
    table("1000 runs", "C2ST", "By observation", "Most runs", "Most seconds", "Flagged")
    for name in options.tasks:
        task, observations, references = black_boxes.load(options.data, name)
        scores, runs, times, flagged = [], [], [], 0
        for x, reference in zip(observations, references, strict=True):
            task.runs = 0
            post, time = seconds(
                lambda t=task, x=x: urcd.posterior(
                    t.model, x, num_simulations=1000, num_samples=10_000, seed=0
                )
            )
            runs, times = [*runs, task.runs], [*times, time]
            flagged += post.reliable is False
            scores.append(c2st(reference, post.samples["theta"]))
        each = " ".join(f"{score:.3f}" for score in scores)
        row(name, np.mean(scores), each, max(runs), max(times), flagged)


def peers(options):
    table("sbi, 1000 runs, first observation", "C2ST", "Seconds")
    for file in sorted(options.peers.glob("*.pt")):
        result, name = torch.load(file), file.stem.partition("_")[2]
        if name in options.tasks:
            reference = black_boxes.load(options.data, name)[2][0]
            row(file.stem, c2st(reference, result["draws"]), result["seconds"])


def amortized(options):
    table("10,000 runs", "Family", "C2ST", "By a forest", "Runs", "Seconds")
    for name in options.tasks:
        task, observations, references = black_boxes.load(options.data, name)
        guide, time = seconds(
            lambda t=task, x=observations[0]: urcd.amortize(
                t.model, x, num_simulations=10_000, seed=0
            )
        )
        draws = [guide.posterior(x, seed=0).samples["theta"] for x in observations]
        scores = [
            np.mean([c2st(*pair, forest) for pair in zip(references, draws, strict=True)])
            for forest in (False, True)
        ]
        row(name, guide.family, *scores, task.runs, time)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (rounds, peers, amortized)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder that holds sbibm/")
    parser.add_argument("--peers", type=Path, default=Path("build/sbi"), help="sbi's draws")
    parser.add_argument("--parts", nargs="+", default=list(parts), choices=parts)
    parser.add_argument("--tasks", nargs="+", default=black_boxes.NAMES, choices=black_boxes.NAMES)
    options = parser.parse_args()
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", "the posterior is unreliable")
    for name in options.parts:
        parts[name](options)
