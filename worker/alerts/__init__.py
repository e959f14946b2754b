"""Alerts: rules over the totals, dead letters and a daily checkpoint. See docs/alerts.md."""
