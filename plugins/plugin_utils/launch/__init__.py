"""From the variables of a job to what each node is told."""
