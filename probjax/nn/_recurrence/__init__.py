"""Recurrent cells scanned over sequences."""
