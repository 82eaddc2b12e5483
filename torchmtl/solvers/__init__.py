"""Functions of tensors that turn a `Problem` into a `Posterior`; `choose.solve` picks among them."""
