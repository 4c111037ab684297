"""What differs between kinds of workload."""
