"""The default Gaussian-process model, its likelihood and its tuning."""
