"""Arrays, frames and table files, turned into tensors."""
