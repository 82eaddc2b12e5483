"""Task relations, base kernels, and the covariances that solvers work on."""
