"""`make bench`: Muster beside what it replaces, on lab hosts."""
