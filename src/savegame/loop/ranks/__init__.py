"""One Checkpointer across the ranks of torch.distributed. Imported only when a process group is up."""
