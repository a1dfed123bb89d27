"""Plan a launch: turn a job's variables and the nodes' facts into each node's scripts and spec."""
