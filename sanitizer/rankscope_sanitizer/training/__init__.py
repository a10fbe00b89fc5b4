"""The loss, gradients and weights of each step, and what is wrong with them."""
