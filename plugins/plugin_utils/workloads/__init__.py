"""The jobs that come with Muster. A new one is a file here and a row in table.py."""
