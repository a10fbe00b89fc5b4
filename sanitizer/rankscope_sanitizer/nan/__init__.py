"""The first operator that made a NaN or an infinity, and where that went."""
