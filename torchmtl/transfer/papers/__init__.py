"""The methods of the papers, and what their baselines share. The default, `TransferRegressor`, uses none of it."""
