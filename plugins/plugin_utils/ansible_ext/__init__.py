"""The base of the action plugins, and all use of ansible-core's private API."""
