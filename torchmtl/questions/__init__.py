"""What both regressors answer beyond a prediction: draws and totals, explanations, and what to label next."""
