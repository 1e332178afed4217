"""One Checkpointer across the ranks of `torch.distributed` or `jax.distributed`. Imported only if there are several."""
