"""Benchmarks beside the peers. `python -m experiments.benchmarks --help` lists them."""
