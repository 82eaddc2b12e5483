"""The papers' experiments and the published benchmarks. Run one with `python -m experiments configs/NAME.yaml`."""
