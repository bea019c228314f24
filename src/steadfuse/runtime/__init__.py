"""Op registration, launch plans, their two executors and platform facts."""
