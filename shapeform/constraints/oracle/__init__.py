"""Separation oracles, which bound a constraint's violation over its whole domain."""
