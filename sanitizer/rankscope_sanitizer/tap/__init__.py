"""What the `nan`, `drift` and `race` sanitizers share: operator calls, with their tensors."""
