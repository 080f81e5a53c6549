"""Passes that avoid computing rows on which no output depends."""
