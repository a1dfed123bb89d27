"""The operations that the controller and Slurm start on a node."""
