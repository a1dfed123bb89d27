"""What provision.yml and teardown.yml do, whichever provider they ask."""
