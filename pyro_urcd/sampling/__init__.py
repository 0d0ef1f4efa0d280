"""Optimisers, EM and importance sampling, on tensors and log-densities alone."""
