"""Scheduling, caching, speculation and finish rules. No native code, clock or threads."""
