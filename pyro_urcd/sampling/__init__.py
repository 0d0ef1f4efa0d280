"""Optimisers, EM, importance sampling and Markov chains, on tensors and log-densities alone."""
