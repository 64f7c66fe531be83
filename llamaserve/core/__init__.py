"""The types that every layer shares, and the little that they all need from files and the machine."""
