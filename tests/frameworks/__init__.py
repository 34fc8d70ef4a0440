"""Training scripts that know nothing of mfud, and the harness that runs them under it."""
