"""Seeded random graphs, compared with an independent reference. See docs/internals/testing.md."""
