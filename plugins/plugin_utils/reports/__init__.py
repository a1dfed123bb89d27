"""What health.yml and benchmark.yml leave behind: a table, JSON, metrics and a page."""
