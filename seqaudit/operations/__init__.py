"""One package per operation, each with spec.py, result.py, run.py and view.py. registry.py lists them."""
