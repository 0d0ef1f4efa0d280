"""Users' data: arrays, frames, categories, scaling and supports."""
