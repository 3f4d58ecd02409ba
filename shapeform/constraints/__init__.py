"""Enforce the constraints of ``subject to`` over their whole domains, by cutting planes."""
