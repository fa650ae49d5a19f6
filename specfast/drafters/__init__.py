"""The kinds of drafter, their registry, and the choice that draft="auto" makes."""
