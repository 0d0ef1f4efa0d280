"""A simulator's likelihood, learned from its runs. Tensors only."""
