"""Call Slurm's commands and parse their output, decide on requeues, and pass secrets to a batch job."""
