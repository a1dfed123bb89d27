"""The bundled training workloads. To add one, add a module here and list it in table.py."""
