"""Running a job through Slurm: on the login node, and inside the allocation."""
