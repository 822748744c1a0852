"""Many runs together: arms and seeds, their statistics, and the reports."""
