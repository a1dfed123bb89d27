"""Find a job's saves, judge them, copy them, and put the right one in place before a restart."""
