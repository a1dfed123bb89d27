"""Write the reports of health.yml and benchmark.yml: a terminal table, JSON, Prometheus metrics and HTML."""
