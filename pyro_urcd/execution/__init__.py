"""Running a function many times: vmap, workers and folders of chunks."""
