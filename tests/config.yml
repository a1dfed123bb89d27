---
# For ansible-test: the Pythons that node code supports.
modules:
  python_requires: ">=3.9"
