"""ArviZ, scikit-learn and saved files."""
