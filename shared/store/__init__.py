"""All that reads the database: tables, search, queries, and checks against the ledger."""
