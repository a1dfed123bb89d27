"""Plan a job for SSH or for Slurm, behind one interface."""
