"""The checks that need only the quick probe. They run on the controller, and under Slurm on the job's nodes."""
