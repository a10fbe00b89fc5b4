"""Lines ranks up: their calls, their clocks and their intervals."""
