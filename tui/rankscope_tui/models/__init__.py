"""What the screens draw, arranged ahead of time so that a key press only looks things up."""
