"""What runs inside an agent: the client and its spool."""
