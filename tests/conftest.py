"""Fixtures and rules for all tests."""

pytest_plugins = ["support.fixtures", "support.cloud_accounts"]
