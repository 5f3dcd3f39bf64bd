"""What two files share. It knows nothing of the verdicts, so that it can catch their mistakes."""
