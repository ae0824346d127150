"""Chips, layout checks and cost formulas."""
