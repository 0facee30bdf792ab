"""What the families share in working across the ranks of `torch.distributed`."""
