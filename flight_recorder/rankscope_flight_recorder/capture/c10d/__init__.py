"""What the collective source needs to know about torch.distributed."""
