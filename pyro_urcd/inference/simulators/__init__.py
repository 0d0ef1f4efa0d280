"""A model as a prior and a simulator: what `amortize` and the rounds of `posterior` both need."""
