"""Start, inspect and stop a run over SSH or through Slurm, behind one interface."""
