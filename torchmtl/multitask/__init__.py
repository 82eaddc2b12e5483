"""Multi-task estimators: the exact `MultiTaskKRR` and the self-tuning `MultiTaskRegressor`."""
