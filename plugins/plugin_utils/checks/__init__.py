"""Health and preflight checks: pure functions from nodes' facts to findings."""
