"""What every route goes through: access rules, reading the body, and errors."""
