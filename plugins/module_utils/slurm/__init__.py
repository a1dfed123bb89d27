"""Call Slurm's commands and parse their output, and pass secrets to a batch job."""
