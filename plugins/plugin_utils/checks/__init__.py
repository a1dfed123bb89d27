"""The checks of health.yml that need the deep probe: pure functions from nodes' facts to findings."""
