"""A team's own policy: what it says of tools, and its rules."""
