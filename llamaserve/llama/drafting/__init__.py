"""The scheduler's `DraftSource`, as a draft model and as an MTP head."""
