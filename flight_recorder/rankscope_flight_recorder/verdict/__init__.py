"""Why a job failed or hangs."""
