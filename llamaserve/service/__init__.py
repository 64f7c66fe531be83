"""The one pipeline that every dialect calls."""
