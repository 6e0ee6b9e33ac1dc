"""The HTTP application: every API's routes, behind one guard."""
