"""Objects in long-lived processes of their own, which are allowed to die."""
